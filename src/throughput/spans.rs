//! The calling threads' subscriber, and the recording of the timed phase.

use std::path::PathBuf;

use tracing::Dispatch;
use tracing::subscriber::NoSubscriber;
use tracing_subscriber::layer::SubscriberExt;

use super::Options;
use crate::error::{Error, Result};
use crate::handle::Handle;
use crate::layer::CudaLayer;
use crate::profile::{Process, Profile};
use crate::recording::Recording;

pub(super) struct Spans {
    dispatch: Option<Dispatch>,
    handle: Option<Handle>,
    recording: Option<Recording>,
    path: Option<PathBuf>,
}

impl Spans {
    pub(super) fn new(options: &Options) -> Result<Self> {
        let current = tracing::dispatcher::get_default(Dispatch::clone);
        let dispatch = Some(current).filter(|dispatch| !dispatch.is::<NoSubscriber>());
        let mut spans = Self { dispatch, handle: None, recording: None, path: options.profile_path.clone() };
        if options.profile || spans.path.is_some() {
            spans.check_folder()?;
            spans.handle = Some(spans.find_layer()?);
        }
        Ok(spans)
    }

    /// So that a slip in the path does not cost a long run.
    fn check_folder(&self) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        let path = Process::current().expand_path(path);
        let folder = path.with_file_name(".").metadata();
        folder.map(drop).map_err(|error| Error::io(format_args!("cannot write {}", path.display()), error))
    }

    fn find_layer(&mut self) -> Result<Handle> {
        let dispatch = self.dispatch.get_or_insert_with(|| {
            Dispatch::new(tracing_subscriber::registry().with(crate::builder().build().0))
        });
        // A span stays with the subscriber that made it, so a second one would miss those stored in a model.
        let handle = dispatch.downcast_ref::<CudaLayer>().and_then(|layer| layer.handle.downcast_ref());
        handle.cloned().ok_or_else(|| {
            Error::invalid_input(
                "a profile needs this crate's layer in the tracing subscriber, outside any reload",
            )
        })
    }

    pub(super) fn is_profiled(&self) -> bool {
        self.handle.is_some()
    }

    pub(super) fn dispatch(&self) -> Option<Dispatch> {
        self.dispatch.clone()
    }

    pub(super) fn start(&mut self) {
        self.recording = self.handle.as_ref().map(Handle::record);
    }

    pub(super) fn finish(self) -> Result<Option<Profile>> {
        let profile = self.recording.map(Recording::finish);
        if let (Some(profile), Some(path)) = (&profile, &self.path) {
            profile.export_chrome_trace(path)?;
        }
        Ok(profile)
    }
}
