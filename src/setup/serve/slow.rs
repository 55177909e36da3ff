//! `GET /slow`: the slow steps of the last day, as text or as JSON.

use super::http::{Response, TEXT};
use crate::{Handle, text};

pub(super) fn answer(handle: &Handle, query: &str) -> Result<Response<'static>, Response<'static>> {
    let mut is_json = false;
    for (name, value) in form_urlencoded::parse(query.as_bytes()) {
        is_json = match (&*name, &*value) {
            ("format", "json") => true,
            ("format", "text") => false,
            _ => {
                let option = text::bounded(format_args!("{name}={value}"));
                return Err(Response::bad_request(format!(
                    "{option:?} is not allowed: use format=text or format=json"
                )));
            }
        };
    }
    let steps = handle.slow_steps();
    if is_json {
        Ok(Response::ok("application/json", move |out| steps.write_json(out)))
    } else {
        Ok(Response::ok(TEXT, move |out| writeln!(out, "{steps}")))
    }
}
