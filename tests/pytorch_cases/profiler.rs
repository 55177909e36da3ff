//! Trees, averages, tables and exports.

use serde_json::{Value, json};
use tracing_cuda::profile::pytorch::{
    DeviceType, EventList, EventRef, FunctionEvent, FunctionEventAvg, KeyOptions, Table, Totals,
};

use crate::{Family, Outcome, array, get, text};

pub const FAMILY: Family = Family {
    ops: &["tree", "key_averages", "total_average", "table", "export_stacks", "export_chrome_trace", "repr"],
    run,
};

pub fn run(case: &Value, op: &str, args: &Value) -> Outcome {
    let first = get::<Option<usize>>(args, "first").unwrap_or(usize::MAX);
    let mut events =
        (array(&case["events"]).iter().take(first).map(event).collect::<Result<EventList, _>>()?)
            .profile_memory(get(&case["options"], "profile_memory"))
            .with_flops(get(&case["options"], "with_flops"));
    events.build_tree()?;
    let averages =
        args["on"].is_object().then(|| events.key_averages(key_options(&args["on"]))).transpose()?;
    let mut file = Vec::new();
    Ok(match (op, &averages) {
        ("tree", _) => json!({
            "self_cpu_time_total": events.self_cpu_time_total(),
            "events": events.iter().map(tree_node).collect::<Value>(),
        }),
        ("key_averages", _) => events.key_averages(key_options(args))?.iter().map(average).collect(),
        ("total_average", None) => total(&events.total_average()),
        ("total_average", Some(rows)) => total(&rows.total_average()),
        ("table", None) => table(events.table(), args)?,
        ("table", Some(rows)) => table(rows.table(), args)?,
        ("repr", None) => events.iter().map(|event| format!("{event:?}")).collect(),
        ("repr", Some(rows)) => rows.iter().map(|row| format!("{row:?}")).collect(),
        ("export_stacks", rows) => {
            let metric = text(&args["metric"]).parse()?;
            match rows {
                Some(rows) => rows.export_stacks(&mut file, metric)?,
                None => events.export_stacks(&mut file, metric)?,
            }
            String::from_utf8(file)?.into()
        }
        ("export_chrome_trace", _) => {
            events.export_chrome_trace(&mut file)?;
            serde_json::from_slice(&file)?
        }
        _ => unreachable!(),
    })
}

fn event(json: &Value) -> tracing_cuda::Result<FunctionEvent> {
    let (start, end) = (get(json, "start_us"), get(json, "end_us"));
    let mut event = FunctionEvent::new(get(json, "id"), text(&json["name"]), get(json, "thread"), start, end)
        .with_device_type(if json["device_type"] == "CUDA" { DeviceType::Cuda } else { DeviceType::Cpu })
        .with_device_index(get(json, "device_index"))
        .with_async(get(json, "is_async"))
        .with_remote(get(json, "is_remote"))
        .with_legacy(get(json, "is_legacy"))
        .with_fwd_thread(get(json, "fwd_thread"))
        .with_sequence_nr(get(json, "sequence_nr"))
        .with_node_id(get(json, "node_id"))
        .with_scope(get(json, "scope"))
        .with_cpu_memory_usage(get(json, "cpu_memory_usage"))
        .with_cuda_memory_usage(get(json, "cuda_memory_usage"));
    if let Some(flops) = get(json, "flops") {
        event = event.with_flops(flops);
    }
    if let Some(name) = json["trace_name"].as_str() {
        event = event.with_trace_name(name);
    }
    if let Some(shapes) = get(json, "input_shapes") {
        event = event.with_input_shapes(shapes);
    }
    if let Some(stack) = get::<Option<Vec<String>>>(json, "stack") {
        event = event.with_stack(stack);
    }
    for kernel in array(&json["kernels"]) {
        event.append_kernel(text(&kernel["name"]), get(kernel, "device"), get(kernel, "duration"))?;
    }
    Ok(event)
}

fn key_options(args: &Value) -> KeyOptions {
    KeyOptions::default()
        .group_by_input_shapes(get(args, "group_by_input_shapes"))
        .group_by_stack_n(get(args, "group_by_stack_n"))
}

fn table<'a>(mut table: Table<'a>, args: &'a Value) -> Outcome {
    if let Some(key) = args["sort_by"].as_str() {
        table = table.sort_by(key.parse()?);
    }
    if let Some(header) = args["header"].as_str() {
        table = table.header(header);
    }
    let table = table
        .row_limit(usize::try_from(get::<i64>(args, "row_limit")).ok())
        .max_src_column_width(get(args, "max_src_column_width"))
        .top_level_events_only(get(args, "top_level_events_only"));
    Ok(table.to_string().into())
}

fn tree_node(event: EventRef<'_>) -> Value {
    let place = json!({
        "id": event.id(),
        "parent": event.cpu_parent().map(|parent| parent.id()),
        "children": event.cpu_children().map(|child| child.id()).collect::<Value>(),
        "kernels": event.kernels().iter().map(|kernel| kernel.duration).collect::<Value>(),
        "stack": event.stack(),
    });
    joined(place, derived(event.totals()))
}

fn average(row: &FunctionEventAvg) -> Value {
    let (first, shapes) = (row.first(), row.input_shapes_text());
    let from_first = json!({
        "node_id": first.node_id(),
        "is_async": first.is_async(),
        "is_remote": first.is_remote(),
        "is_legacy": first.is_legacy(),
        "scope": first.scope(),
        "device_type": if first.device_type() == DeviceType::Cuda { "CUDA" } else { "CPU" },
        "stack": row.stack(),
        "parent": row.cpu_parent(),
        "input_shapes": if shapes.is_empty() { json!("") } else { json!(row.input_shapes()) },
    });
    joined(from_first, sums(row))
}

fn total(row: &FunctionEventAvg) -> Value {
    joined(sums(row), json!({ "cpu_time": row.totals().cpu_time(), "cuda_time": row.totals().cuda_time() }))
}

fn sums(row: &FunctionEventAvg) -> Value {
    let totals = row.totals();
    let own = json!({
        "key": row.key(),
        "count": totals.count,
        "flops": totals.flops,
        "cpu_memory_usage": totals.cpu_memory_usage,
        "cuda_memory_usage": totals.cuda_memory_usage,
    });
    joined(own, derived(totals))
}

fn derived(totals: Totals) -> Value {
    json!({
        "cpu_time_total": totals.cpu_time_total,
        "self_cpu_time_total": totals.self_cpu_time_total,
        "cuda_time_total": totals.cuda_time_total,
        "self_cuda_time_total": totals.self_cuda_time_total,
        "self_cpu_memory_usage": totals.self_cpu_memory_usage,
        "self_cuda_memory_usage": totals.self_cuda_memory_usage,
    })
}

fn joined(first: Value, second: Value) -> Value {
    let (Value::Object(first), Value::Object(second)) = (first, second) else { unreachable!() };
    first.into_iter().chain(second).collect()
}
