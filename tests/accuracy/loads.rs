//! Programs whose steps vary in the ways that real ones do. Each function runs one step.

use std::sync::LazyLock;

use super::world::World;

pub type Load = Box<dyn FnMut(&mut World)>;

fn log_normal(world: &mut World, sigma: f64) -> f64 {
    let (radius, angle) = (1.0 - world.rng.f64(), world.rng.f64() * std::f64::consts::TAU);
    (sigma * (-2.0 * radius.ln()).sqrt() * angle.cos() - sigma * sigma / 2.0).exp()
}

fn one_in(world: &mut World, steps: u32) -> bool {
    world.rng.u32(..steps) == 0
}

fn layers(world: &mut World, count: u32, factor: &mut impl FnMut(&mut World, &str, u32) -> f64) {
    const LAYER: [(&str, f64); 6] =
        [("norm", 8.0), ("qkv", 40.0), ("attn", 70.0), ("proj", 22.0), ("norm", 8.0), ("mlp", 120.0)];
    for layer in 0..count {
        world.span("layer", |world| {
            for (name, micros) in LAYER {
                let micros = micros * factor(world, name, layer);
                world.work(0.2);
                world.kernel(name, micros);
            }
        });
    }
}

/// A step of 10 ms. `factor` scales a kernel, given its span and its layer.
fn model(world: &mut World, mut factor: impl FnMut(&mut World, &str, u32) -> f64) {
    world.span("step", |world| {
        layers(world, 32, &mut factor);
        for (name, micros) in [("all_reduce", 700.0), ("head", 700.0), ("sample", 30.0)] {
            let micros = micros * factor(world, name, 0);
            world.kernel(name, micros);
        }
    });
}

fn scale_one(world: &mut World, span: &str, factor: f64) {
    model(world, |_, name, _| if name == span { factor } else { 1.0 });
}

fn prompt_factor(name: &str, prompt: f64) -> f64 {
    match name {
        "attn" => 1.0 + (prompt / 800.0).powi(2),
        "head" | "sample" => 1.0,
        _ => 1.0 + prompt / 300.0,
    }
}

fn experts() -> Load {
    const NAMES: [&str; 8] = ["e0", "e1", "e2", "e3", "e4", "e5", "e6", "e7"];
    let mut topic = [0.0; 8];
    Box::new(move |world| {
        if topic[0] == 0.0 || one_in(world, 100) {
            topic = std::array::from_fn(|expert| log_normal(world, 0.7) / (expert + 1) as f64);
        }
        world.enter("step");
        for _ in 0..16 {
            let drawn = topic.map(|share| share * log_normal(world, 0.7));
            world.span("layer", |world| {
                world.kernel("attn", 150.0);
                world.kernel("router", 10.0);
                for (name, share) in NAMES.into_iter().zip(drawn) {
                    world.kernel(name, 10.0 + 384.0 * share / drawn.iter().sum::<f64>());
                }
            });
        }
        world.exit();
    })
}

/// A recorded step of a candle model, with each segment's host time varied a little.
fn recorded(rows: &'static [(Option<&'static str>, f64)]) -> Load {
    Box::new(move |world| {
        for &(entered, micros) in rows {
            let micros = micros * log_normal(world, 0.1);
            world.work(micros);
            match entered {
                Some(name) => world.enter(name),
                None => world.exit(),
            }
        }
    })
}

/// The boundaries of a recording, each with the name that it enters and the microseconds before it.
fn boundaries(text: &'static str) -> Vec<(Option<&'static str>, f64)> {
    let (mut rows, mut last_ns) = (Vec::new(), 0.0);
    for columns in text.lines().skip(1).map(|line| line.split('\t').collect::<Vec<_>>()) {
        if ["enter", "exit"].contains(&columns[1]) {
            let host_ns: f64 = columns[0].parse().unwrap();
            rows.push(((columns[1] == "enter").then_some(columns[2]), (host_ns - last_ns) / 1e3));
            last_ns = host_ns;
        }
    }
    rows
}

fn short_step(world: &mut World, stall: impl FnOnce(&mut World)) {
    world.span("step", |world| {
        for (name, micros) in [("embed", 15.0), ("mlp", 55.0), ("head", 25.0)] {
            let micros = micros * log_normal(world, 0.3);
            world.kernel(name, micros);
        }
        world.span("sample", |world| {
            world.work(5.0);
            stall(world);
        });
    });
    world.work(10.0);
}

/// A small and a large model share their spans, and serve 200 tenants. Each is chosen for about `steps_in_a_row`.
fn short_steps_of_two_models(steps_in_a_row: u32) -> Load {
    let mut is_large = false;
    Box::new(move |world| {
        if one_in(world, steps_in_a_row) {
            is_large = one_in(world, 3);
        }
        let (model, attn, mlp) = if is_large { ("large", 30.0, 110.0) } else { ("small", 25.0, 10.0) };
        (world.fields.model, world.fields.tenant) = (model, world.rng.u32(..200));
        world.span("step", |world| {
            for (name, micros) in [("attn", attn), ("mlp", mlp), ("attn", attn), ("mlp", mlp)] {
                let micros = micros * log_normal(world, 0.2);
                world.kernel(name, micros);
            }
        });
    })
}

pub fn named(name: &str) -> Load {
    macro_rules! recording {
        ($file:literal) => {{
            static ROWS: LazyLock<Vec<(Option<&str>, f64)>> =
                LazyLock::new(|| boundaries(include_str!(concat!("../data/recordings/", $file))));
            recorded(&ROWS)
        }};
    }
    let mut steps = 0;
    match name {
        "steady" => Box::new(|world| model(world, |_, _, _| 1.0)),
        "log-normal" => Box::new(|world| model(world, |world, _, _| log_normal(world, 0.5))),
        "pareto" => Box::new(|world| {
            model(world, |world, _, _| ((1.0 - world.rng.f64()).powf(-1.0 / 1.5) / 3.0).min(100.0))
        }),
        "lengths" => Box::new(|world| {
            let factor = log_normal(world, 0.8);
            scale_one(world, "attn", factor);
        }),
        "prefills" => Box::new(|world| {
            let prompt = if one_in(world, 10) { (800.0 * log_normal(world, 1.0)).min(8192.0) } else { 0.0 };
            model(world, |_, name, _| prompt_factor(name, prompt));
        }),
        "spike in all_reduce" | "spike in every attn" => {
            let span = if name.ends_with("attn") { "attn" } else { "all_reduce" };
            Box::new(move |world| {
                let factor = if one_in(world, 100) { 50.0 } else { 1.0 };
                scale_one(world, span, factor);
            })
        }
        "spike in one attn" => Box::new(|world| {
            let slow = if one_in(world, 100) { world.rng.u32(..32) } else { u32::MAX };
            model(world, |_, name, layer| if name == "attn" && layer == slow { 500.0 } else { 1.0 });
        }),
        "periodic" => Box::new(move |world| {
            steps += 1;
            scale_one(world, "all_reduce", if steps % 8 == 0 { 8.0 } else { 0.02 });
        }),
        "regression" => {
            Box::new(|world| scale_one(world, "attn", if world.machine.seconds() > 30.0 { 1.5 } else { 1.0 }))
        }
        "host blocks" => Box::new(|world| {
            world.span("step", |world| {
                layers(world, 16, &mut |_, _, _| 1.0);
                let micros = if one_in(world, 50) { 50e3 } else { 1.0 };
                world.span("fetch", |world| world.block(micros));
                layers(world, 16, &mut |_, _, _| 1.0);
            })
        }),
        "experts" => experts(),
        "changing shape" => Box::new(|world| {
            world.span("step", |world| {
                if one_in(world, 4) {
                    (0..world.rng.u32(1..6)).for_each(|_| world.kernel("vision", 2000.0));
                }
                let count = world.rng.u32(4..48);
                layers(world, count, &mut |world, _, _| log_normal(world, 0.2));
                world.kernel("head", 700.0);
            })
        }),
        "flat request" => Box::new(|world| {
            let (prompt, decodes) = (world.rng.f64() * 4000.0, world.rng.u32(1..=60));
            world.span("request", |world| {
                layers(world, 32, &mut |_, name, _| prompt_factor(name, prompt));
                for _ in 0..decodes {
                    layers(world, 32, &mut |_, name, _| {
                        if name == "attn" { 0.3 + prompt / 4000.0 } else { 1.0 }
                    });
                    world.kernel("head", 700.0);
                }
            });
        }),
        "two models" => Box::new(|world| {
            let is_large = one_in(world, 3);
            model(world, |_, name, _| match (is_large, name) {
                (false, _) => 0.5,
                (true, "mlp") => 4.0,
                (true, _) => 1.5,
            });
        }),
        "short steps of two models" => short_steps_of_two_models(1),
        "short steps of two models in turns" => short_steps_of_two_models(200),
        "decodes and prefills by label" => Box::new(|world| {
            let prompt = if one_in(world, 10) { (4000.0 * log_normal(world, 0.5)).min(8192.0) } else { 0.0 };
            world.fields.model = if prompt > 0.0 { "prefill" } else { "decode" };
            model(world, |_, name, _| prompt_factor(name, prompt));
        }),
        "tenants that are all alike" => Box::new(|world| {
            (world.fields.model, world.fields.tenant) = ("only", world.rng.u32(..200));
            model(world, |world, _, _| log_normal(world, 0.5));
        }),
        "slow warm-up" => Box::new(move |world| {
            steps += 1;
            model(
                world,
                |_, name, layer| if steps == 1 && layer == 0 && name != "mlp" { 2000.0 } else { 1.0 },
            );
        }),
        "rare long step" | "rare long step with a field" => {
            let has_field = name.ends_with("field");
            Box::new(move |world| {
                steps += 1;
                let (tokens, linear, attn) =
                    if steps % 40 == 0 { (512.0, 10e3, 135e3) } else { (1.0, 300.0, 350.0) };
                world.fields.size = if has_field { tokens } else { 0.0 };
                world.span("step", |world| {
                    for _ in 0..2 {
                        (0..4).for_each(|_| world.kernel("linear", linear));
                        world.kernel("attn", attn);
                    }
                    world.kernel("head", 2.0 * linear);
                });
            })
        }
        "prefills with a field" => Box::new(|world| {
            let prompt = if one_in(world, 10) { (800.0 * log_normal(world, 1.0)).min(8192.0) } else { 0.0 };
            world.fields.size = 1.0 + prompt as f32;
            model(world, |_, name, _| prompt_factor(name, prompt));
        }),
        "short steps" => Box::new(|world| short_step(world, |_| ())),
        "short steps that stall" => Box::new(|world| {
            short_step(world, |world| {
                if one_in(world, 30_000) {
                    world.block(300e3);
                }
            })
        }),
        "short steps in bursts" => Box::new(|world| {
            (0..world.rng.u32(1..200)).for_each(|_| short_step(world, |_| ()));
            let micros = 10e3 * log_normal(world, 1.0);
            world.block(micros);
        }),
        "minilm" => recording!("minilm.tsv"),
        "llama" => recording!("llama.tsv"),
        "bert" => recording!("bert.tsv"),
        _ => panic!("no load is named {name}"),
    }
}
