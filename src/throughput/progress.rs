//! A bar on standard error, if that is a terminal and the feature `progress` is on.

use std::time::Duration;

#[derive(Default)]
pub(super) struct Progress {
    #[cfg(feature = "progress")]
    bar: bar::Bar,
}

impl Progress {
    pub(super) const INTERVAL: Duration = Duration::from_millis(100);

    #[cfg_attr(not(feature = "progress"), allow(unused_variables))]
    pub(super) fn show(&mut self, label: &str, done: u64, total: u64) {
        #[cfg(feature = "progress")]
        self.bar.show(label, done, total);
    }
}

#[cfg(feature = "progress")]
mod bar {
    use std::time::Instant;

    use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

    pub(super) struct Bar {
        bar: ProgressBar,
        drawn_at: Instant,
    }

    impl Default for Bar {
        fn default() -> Self {
            let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {elapsed}");
            let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
            Self { bar: bar.with_finish(ProgressFinish::AndClear), drawn_at: Instant::now() }
        }
    }

    impl Bar {
        /// A short run draws nothing.
        pub(super) fn show(&mut self, label: &str, done: u64, total: u64) {
            if self.drawn_at.elapsed() >= super::Progress::INTERVAL {
                self.drawn_at = Instant::now();
                self.bar.update(|state| {
                    state.set_len(total);
                    state.set_pos(done);
                });
                self.bar.set_message(label.to_owned());
            }
        }
    }
}
