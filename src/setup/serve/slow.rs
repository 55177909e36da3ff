//! `GET /slow`: the slow steps of the last day, as text or as JSON.

use super::http::{Response, TEXT};
use super::query::wants_json;
use crate::Handle;

pub(super) fn answer(handle: &Handle, query: &str) -> Result<Response<'static>, Response<'static>> {
    let is_json = wants_json(query).map_err(Response::bad_request)?;
    let steps = handle.slow_steps();
    if is_json {
        Ok(Response::ok("application/json", move |out| steps.write_json(out)))
    } else {
        Ok(Response::ok(TEXT, move |out| writeln!(out, "{steps}")))
    }
}
