//! What looking out for graph captures costs a program that has the feature and has not asked for kernels.

use sim::Subprocess;
use tracing::info_span;
use tracing_cuda::Stream;

use crate::rig::*;

#[test]
fn a_new_attribute_value_does_not_make_entries_ask_for_captures() {
    Subprocess::new().run(|| {
        Rig::new(tracing_cuda::builder().attributes(["tenant"])).check(|rig| {
            let _bound = Stream::from(&rig.stream).bind();
            let linear = info_span!("linear");
            let step = |tenant: u32| info_span!("step", tenant);
            // This uses up the watch of 16,384 entries that the new call paths begin.
            for _ in 0..100 {
                step(0).in_scope(|| (0..200).for_each(|_| linear.in_scope(|| ())));
            }
            let (mut counted, mut asked) = (0, 0);
            for tenant in 1..=20 {
                let _step = step(tenant).entered();
                for _ in 0..200 {
                    let before = rig.sim.my_calls();
                    linear.in_scope(|| ());
                    let after = rig.sim.my_calls();
                    // An entry that is timed has to ask anyway.
                    if after.of("cuEventRecord") == before.of("cuEventRecord") {
                        counted += 1;
                        asked +=
                            u32::from(after.of("cuStreamIsCapturing") > before.of("cuStreamIsCapturing"));
                    }
                }
            }
            assert!(asked < counted / 10, "{asked} of {counted} counted entries asked the driver");
        });
    });
}
