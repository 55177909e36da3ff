//! Runtimes that launch from a thread of their own, which enters no span.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, mpsc};

use sim::Subprocess;
use tracing::info_span;
use tracing_cuda::cupti::Options;
use tracing_cuda::profile::{GroupBy, Measure};
use tracing_cuda::{Batch, Profile, RecordOptions, Schedule};

use crate::rig::*;

/// Like CubeCL's client, it holds kernels back until it has 32 or is flushed, and then another thread launches them.
struct Client {
    pending_micros: Vec<u64>,
    batches: mpsc::Sender<Vec<u64>>,
    launched: mpsc::Receiver<()>,
}

impl Client {
    fn launch(&mut self, micros: u64) {
        self.pending_micros.push(micros);
        if self.pending_micros.len() == 32 {
            self.flush();
        }
    }

    fn flush(&mut self) {
        self.batches.send(std::mem::take(&mut self.pending_micros)).unwrap();
        self.launched.recv().unwrap();
    }

    /// Twenty layers, each with 9 us of `attention` and 1 us of `mlp`. A batch always fills up inside `mlp`.
    fn layers(&mut self, spans_wait: bool) {
        for _ in 0..20 {
            for (span, kernels) in [(info_span!("attention"), &[3, 3, 3][..]), (info_span!("mlp"), &[1])] {
                let _span = span.entered();
                for &micros in kernels {
                    self.launch(micros);
                }
                if spans_wait {
                    self.flush();
                }
            }
        }
        info_span!("readback").in_scope(|| self.flush());
    }

    fn step(&mut self, spans_wait: bool) {
        info_span!("step").in_scope(|| self.layers(spans_wait));
    }
}

fn with_client<T>(rig: &Rig, program: impl FnOnce(&mut Client) -> T) -> T {
    let ((batches, to_launch), (done, launched)) = (mpsc::channel::<Vec<u64>>(), mpsc::channel());
    let (gpu, stream) = (&rig.gpu, &rig.stream);
    std::thread::scope(|scope| {
        let serve = move || {
            for batch in to_launch {
                batch.into_iter().for_each(|micros| gpu.spin(stream, us(micros)));
                done.send(()).unwrap();
            }
        };
        std::thread::Builder::new().name("runtime".into()).spawn_scoped(scope, serve).unwrap();
        program(&mut Client { pending_micros: Vec::new(), batches, launched })
    })
}

fn record_step(rig: &Rig, options: Options, spans_wait: bool) -> Profile {
    rig.record_with(options, || with_client(rig, |client| client.step(spans_wait)))
}

/// The self kernel times of `step`, `attention` and `mlp`, in microseconds.
fn split(profile: &Profile) -> [u128; 3] {
    ["step", "step/attention", "step/mlp"].map(|path| own_time(profile, path).as_micros())
}

#[test]
fn by_default_the_footer_names_the_thread() {
    Rig::run(|rig| {
        let profile = record_step(rig, simulated(), false);
        assert_eq!(split(&profile), [0, 0, 0]);
        assert_says(&profile, "Work launched outside any span: 200.000us, by the threads runtime ");
    });
}

#[test]
fn work_goes_to_the_outermost_span_unless_each_span_is_said_to_wait() {
    Rig::run(|rig| {
        let profile = record_step(rig, simulated().helper_threads(true), false);
        assert_eq!(split(&profile), [200, 0, 0]);
        assert_says(
            &profile,
            "Work launched by helper threads: 200.000us. It is all under the outermost spans",
        );

        let profile = record_step(rig, simulated().helper_threads(true).spans_wait(true), true);
        assert_eq!(split(&profile), [0, 180, 20]);
        assert!(!profile.to_string().contains("Work launched"), "{profile}");
    });
}

#[test]
fn the_metric_follows_the_same_rule() {
    for (spans_wait, expected) in [(false, &[("step", 200)][..]), (true, &[("attention", 180), ("mlp", 20)])]
    {
        Subprocess::new().run(|| {
            let sums = Arc::new(Mutex::new(HashMap::new()));
            let for_sink = Arc::clone(&sums);
            let sink = move |batch: &Batch| {
                for time in batch.kernel_times() {
                    *for_sink.lock().unwrap().entry(time.name().to_owned()).or_default() +=
                        time.time().as_micros();
                }
            };
            let options = simulated().helper_threads(true).spans_wait(spans_wait);
            Rig::new(tracing_cuda::builder().kernels(options).sink(sink)).check(|rig| {
                eventually(|| cupti_status(&rig.handle).starts_with("on ("));
                with_client(rig, |client| client.step(spans_wait));
                eventually(|| sums.lock().unwrap().values().sum::<u128>() >= 200);
                let expected: HashMap<_, _> =
                    expected.iter().map(|&(name, time)| (name.to_owned(), time)).collect();
                assert_eq!(*sums.lock().unwrap(), expected);
            });
        });
    }
}

#[test]
fn inner_spans_do_not_get_the_work_of_a_step_that_the_recording_lacks() {
    Rig::run(|rig| {
        let profile = with_client(rig, |client| {
            client.step(false);
            let _step = info_span!("step").entered();
            rig.record_with(simulated().helper_threads(true), || client.layers(false))
        });
        assert_eq!([own_time(&profile, "attention"), own_time(&profile, "mlp")], [us(0), us(0)]);
    });
}

#[test]
fn work_goes_to_no_span_while_several_threads_could_be_waiting() {
    Rig::run(|rig| {
        let ((leave, left), (enter, entered)) = (mpsc::channel::<()>(), mpsc::channel());
        // This span is open from before the recording.
        let other =
            std::thread::spawn(move || info_span!("other").in_scope(|| enter.send(()).map(|()| left.recv())));
        entered.recv().unwrap();
        let profile = record_step(rig, simulated().helper_threads(true), false);
        drop(leave);
        assert!(other.join().is_ok());
        assert_eq!(split(&profile), [0, 0, 0]);
        assert_says(&profile, "spans were on several threads");
    });
}

#[test]
fn a_schedule_has_what_the_other_thread_launched_during_its_steps() {
    Rig::run(|rig| {
        for helper_threads in [false, true] {
            let options = RecordOptions::new()
                .schedule(Schedule::new(1, 1, 1).repeat(2))
                .kernels(simulated().helper_threads(helper_threads));
            let recording = rig.handle.record_with(options).unwrap();
            with_client(rig, |client| (0..7).for_each(|_| client.step(false)));
            let profile = recording.finish_within(PATIENCE);
            let report = profile.report(GroupBy::Name);
            let kernels = report.row("spin").and_then(|row| row.times(Measure::Kernel));
            assert_eq!(kernels.map(|times| times.total()), Some(us(400)), "{profile}");
            assert_eq!(own_time(&profile, "step"), us(if helper_threads { 400 } else { 0 }));
            assert_eq!(profile.to_string().contains("outside any span: 400.000us"), !helper_threads);
        }
    });
}
