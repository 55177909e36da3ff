"""PyTorch's side of the benchmark: peer.py PATH/TO/profiler_util.py EVENTS BLOCK_AS_JSON"""
import enum, hashlib, inspect, json, resource, runpy, sys, time, types

path, count, block = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])

# The module needs only this of torch, so libtorch is not in the memory figure.
Device = enum.Enum("DeviceType", ["CPU", "CUDA", "PrivateUse1", "MTIA", "HPU", "XPU"])
sys.modules["torch"] = types.ModuleType("torch")
sys.modules["torch.autograd"] = types.SimpleNamespace(DeviceType=Device)
util = types.SimpleNamespace(**runpy.run_path(path))
device = {"use_device": "cuda"} if "use_device" in inspect.signature(util.FunctionEvent).parameters else {}

events = util.EventList(**device)
for index in range(count):
    number, slot = divmod(index, len(block))
    name, start, end, kernel, on_gpu = block[slot]
    at = number // 4 * 100
    events.append(util.FunctionEvent(
        id=index, name=sys.intern(f"{name}_{number % 50}" if slot == 0 else name), thread=number % 4,
        start_us=at + start, end_us=at + end, stack=[], input_shapes=[], flops=0,
        device_type=Device.CUDA if on_gpu else Device.CPU, **device))
    if kernel:
        events[-1].append_kernel(block[-1][0], 0, kernel)

before = time.process_time()
events._build_tree()
table = events.key_averages().table(sort_by="self_cpu_time_total")
print(json.dumps({
    "seconds": time.process_time() - before,
    "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    "digest": hashlib.sha256(table.encode()).hexdigest(),
}))
