//! The exported functions. Each has the signature and the safety contract of its namesake in `cuda.h`.

use std::ffi::{CStr, c_char, c_void};

use cudarc::driver::sys::CUmemPoolProps;

use super::codes::{self, Answer, INVALID_VALUE, NOT_SUPPORTED};
use super::device::{self, DEVICES};
use super::dispatch;
use super::graph::KernelParams;
use super::ipc::IpcHandle;
use super::logs::LogCallback;
use super::state::memory::{HostAddress, Transfer::*};
use super::symbols::Call;
use super::table::Handle;

/// A pointer for a result. Only a C caller makes one, so it is null or valid.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T: Copy> Out<T> {
    pub fn set(self, value: T) -> Answer {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: see the type.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For a result that the caller may decline.
    fn offer(self, value: T) -> Answer {
        self.set(value).or(Ok(()))
    }
}

/// A pointer to an argument that is replaced by a result; likewise null or valid.
#[repr(transparent)]
struct InOut(*mut u32);

impl InOut {
    fn update(&self, change: impl FnOnce(u32) -> Answer<u32>) -> Answer {
        // SAFETY: see the type.
        let value = unsafe { self.0.as_mut() }.ok_or(INVALID_VALUE)?;
        change(*value).map(|changed| *value = changed)
    }
}

/// A C string from the caller; likewise null or valid.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn get(&self) -> Answer<&str> {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: see the type.
        unsafe { CStr::from_ptr(self.0) }.to_str().map_err(|_| INVALID_VALUE)
    }
}

/// Writes as much of `text` as fits in the caller's buffer of `capacity` bytes, and a NUL.
fn write_text(buffer: Out<u8>, capacity: i32, text: &str) -> Answer {
    let room = usize::try_from(capacity.saturating_sub(1)).map_err(|_| INVALID_VALUE)?;
    let mut bytes = text.bytes().take(room).chain([0]).enumerate();
    bytes.try_for_each(|(index, byte)| Out(buffer.0.wrapping_add(index)).set(byte))
}

macro_rules! exports {
    ($driver:ident; $($name:ident($($argument:ident: $type:ty),*) => $body:expr;)* @look_ups
        $($quick:ident($($asked:ident: $asked_type:ty),*) for $key:expr => $ask:expr, $tell:expr;)*) => {
        // This does not compile if `Call` lists a function that is not exported.
        const _: fn(Call) = |call| match call { $(Call::$name)|* | $(Call::$quick)|* => () };

        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> u32 {
            dispatch::enter(Call::$name, |#[allow(unused_variables)] $driver| $body)
        })*

        $(#[unsafe(no_mangle)]
        unsafe extern "C" fn $quick($($asked: $asked_type),*) -> u32 {
            dispatch::look_up(Call::$quick, $key, |$driver| $ask, $tell)
        })*
    };
}

exports! { d;
    cuInit(flags: u32) => d.init(flags);
    cuDriverGetVersion(out: Out<i32>) => out.set(super::cupti::driver_version());
    cuGetErrorName(code: u32, out: Out<*const c_char>) =>
        out.set(std::ptr::null()).and_then(|()| out.set(codes::describe(code)?.0.as_ptr()));
    cuGetErrorString(code: u32, out: Out<*const c_char>) =>
        out.set(std::ptr::null()).and_then(|()| out.set(codes::describe(code)?.1.as_ptr()));

    cuDeviceGetCount(out: Out<i32>) => out.set(DEVICES as i32);
    cuDeviceGet(out: Out<i32>, ordinal: i32) => out.set(device::check(ordinal)? as i32);
    cuDeviceGetName(out: Out<u8>, capacity: i32, dev: i32) =>
        device::check(dev).and_then(|_| write_text(out, capacity, device::NAME));
    cuDeviceGetPCIBusId(out: Out<u8>, capacity: i32, dev: i32) =>
        write_text(out, capacity, &device::pci_bus_id(dev)?);
    cuDeviceGetUuid(out: Out<[u8; 16]>, dev: i32) => out.set(device::uuid(dev)?);
    cuDeviceGetUuid_v2(out: Out<[u8; 16]>, dev: i32) =>
        out.set(device::uuid(dev)?.map(|byte| if d.is_mig { !byte } else { byte }));
    cuDeviceGetAttribute(out: Out<i32>, attribute: u32, dev: i32) => out.set(device::attribute(attribute, dev)?);
    cuDeviceTotalMem_v2(out: Out<u64>, dev: i32) => out.set(d.pools.of_device(device::check(dev)?).total);

    cuDevicePrimaryCtxRetain(out: Out<Handle>, dev: i32) => out.set(d.retain_primary(dev)?);
    cuDevicePrimaryCtxRelease_v2(dev: i32) => d.release_primary(dev);
    cuDevicePrimaryCtxReset_v2(dev: i32) => d.reset_primary(dev);
    cuCtxCreate_v2(out: Out<Handle>, _flags: u32, dev: i32) => out.set(d.create_context(dev)?);
    cuCtxCreate_v3(out: Out<Handle>, _affinity: *const c_void, _count: i32, _flags: u32, dev: i32) =>
        out.set(d.create_context(dev)?);
    cuCtxCreate_v4(out: Out<Handle>, _parameters: *const c_void, _flags: u32, dev: i32) =>
        out.set(d.create_context(dev)?);
    cuCtxDestroy_v2(context: Handle) => d.destroy_context(context);
    cuCtxSetCurrent(context: Handle) => d.set_context(context);
    cuCtxPushCurrent_v2(context: Handle) => d.push_context(context);
    cuCtxPopCurrent_v2(out: Out<Handle>) => out.offer(d.pop_context()?);
    cuCtxGetDevice(out: Out<i32>) => d.context(Handle::NULL).and_then(|owner| out.set(d.device_of(owner)));
    cuCtxGetDevice_v2(out: Out<i32>, context: Handle) =>
        d.context(context).and_then(|owner| out.set(d.device_of(owner)));
    cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) =>
        d.current().and_then(|_| least.offer(device::PRIORITIES.0).and(greatest.offer(device::PRIORITIES.1)));
    cuCtxSetFlags(_flags: u32) => d.current().map(drop);
    cuCtxSynchronize() => d.synchronize_context(Handle::NULL);
    cuCtxSynchronize_v2(context: Handle) => d.synchronize_context(context);

    cuStreamCreate(out: Out<Handle>, flags: u32) => out.set(d.create_stream(flags, 0)?);
    cuStreamCreateWithPriority(out: Out<Handle>, flags: u32, priority: i32) =>
        out.set(d.create_stream(flags, priority)?);
    cuStreamDestroy_v2(stream: Handle) => d.destroy_stream(stream);
    cuStreamGetId(stream: Handle, out: Out<u64>) => out.set(d.stream_id(stream)?);
    cuStreamGetCtx(stream: Handle, out: Out<Handle>) => out.set(d.inspect_stream(stream)?.context.handle);
    cuStreamGetFlags(stream: Handle, out: Out<u32>) => out.set(d.inspect_stream(stream)?.flags());
    cuStreamGetPriority(stream: Handle, out: Out<i32>) => out.set(d.inspect_stream(stream)?.priority);
    cuStreamQuery(stream: Handle) => d.query_stream(stream);
    cuStreamSynchronize(stream: Handle) => d.synchronize_stream(stream);
    cuStreamWaitEvent(stream: Handle, event: Handle, _flags: u32) => d.wait_event(stream, event);

    cuEventCreate(out: Out<Handle>, flags: u32) => out.set(d.create_event(flags)?);
    cuEventDestroy_v2(event: Handle) => d.destroy_event(event);
    cuEventRecord(event: Handle, stream: Handle) => d.record_event(event, stream, 0);
    cuEventRecordWithFlags(event: Handle, stream: Handle, flags: u32) => d.record_event(event, stream, flags);
    cuEventQuery(event: Handle) => d.query_event(event);
    cuEventSynchronize(event: Handle) => d.synchronize_event(event);
    cuEventElapsedTime(out: Out<f32>, start: Handle, end: Handle) => out.set(d.elapsed_millis(start, end)?);
    cuEventElapsedTime_v2(out: Out<f32>, start: Handle, end: Handle) => out.set(d.elapsed_millis(start, end)?);
    cuIpcGetEventHandle(out: Out<IpcHandle>, event: Handle) => out.set(d.export_event(event)?);
    cuIpcOpenEventHandle(out: Out<Handle>, handle: IpcHandle) => out.set(d.import_event(handle)?);

    cuStreamBeginCapture_v2(stream: Handle, mode: u32) => d.begin_capture(stream, mode);
    cuStreamEndCapture(stream: Handle, out: Out<Handle>) =>
        out.offer(Handle::NULL).and_then(|()| out.offer(d.end_capture(stream)?));
    cuThreadExchangeStreamCaptureMode(mode: InOut) => mode.update(|mode| d.exchange_capture_mode(mode));
    cuStreamGetCaptureInfo_v2(
        stream: Handle, status: Out<u32>, id: Out<u64>, graph: Out<Handle>, _dependencies: *mut c_void, _count: *mut usize
    ) => d.capture_info(stream).and_then(|info| status.set(info.0).and(id.offer(info.1)).and(graph.offer(info.2)));
    cuGraphGetNodes(graph: Handle, nodes: *mut Handle, count: *mut usize) =>
        // SAFETY: the caller's promises are the same.
        unsafe { d.list_nodes(graph, nodes, count) };
    cuGraphNodeGetType(node: Handle, out: Out<u32>) => out.set(d.node_type(node)?);
    cuGraphKernelNodeGetParams_v2(node: Handle, out: Out<KernelParams>) => out.set(d.kernel_params(node)?);
    cuGraphCreate(out: Out<Handle>, _flags: u32) => out.set(d.add_graph(Default::default()));
    cuGraphAddKernelNode_v2(
        out: Out<Handle>, graph: Handle, _dependencies: *const Handle, _count: usize, params: *const KernelParams
    ) =>
        // SAFETY: the caller's promise about `params` is the same.
        out.set(unsafe { d.add_kernel_node(graph, params) }?);
    cuGraphAddChildGraphNode(out: Out<Handle>, graph: Handle, _dependencies: *const Handle, _count: usize, child: Handle) =>
        out.set(d.add_body(graph, child, None)?);
    cuGraphClone(out: Out<Handle>, graph: Handle) => out.set(d.copy_graph(graph)?);
    cuGraphInstantiateWithFlags(out: Out<Handle>, graph: Handle, _flags: u64) => out.set(d.copy_graph(graph)?);
    cuGraphExecUpdate_v2(exec: Handle, graph: Handle, _result: *mut c_void) => d.update_graph(exec, graph);
    cuGraphUpload(graph: Handle, stream: Handle) => d.graph(graph).map(drop).and_then(|()| d.stream(stream)).map(drop);
    cuGraphLaunch(graph: Handle, stream: Handle) => d.launch_graph(graph, stream);
    cuGraphDestroy(graph: Handle) => d.destroy_graph(graph);
    cuGraphExecDestroy(graph: Handle) => d.destroy_graph(graph);

    cuModuleLoad(_out: Out<Handle>, _path: Text) => Err(NOT_SUPPORTED);
    cuModuleLoadData(out: Out<Handle>, ptx: Text) => out.set(d.load_module(ptx.get()?)?);
    cuModuleUnload(module: Handle) => d.unload_module(module);
    cuModuleGetFunction(out: Out<Handle>, module: Handle, name: Text) => out.set(d.function(module, name.get()?)?);
    cuFuncSetAttribute(function: Handle, _attribute: u32, _value: i32) => d.function_name(function).map(drop);
    cuFuncGetName(out: Out<*const c_char>, function: Handle) => out.set(d.function_name(function)?);
    cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        _shared_bytes: u32, stream: Handle, parameters: *const *const c_void, _extra: *const c_void
    ) => if [grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0) {
        Err(INVALID_VALUE)
    } else {
        // SAFETY: the caller's promise about `parameters` is the same.
        unsafe { d.launch(function, [grid_x, grid_y, grid_z], stream, parameters) }
    };

    cuLogsRegisterCallback(callback: Option<LogCallback>, user_data: usize, out: Out<u64>) =>
        out.offer(d.logs.register(callback, user_data)?);
    cuLogsUnregisterCallback(id: u64) => d.logs.unregister(id);

    cuDeviceGetDefaultMemPool(out: Out<Handle>, dev: i32) => out.set(d.pools.default_pool(dev)?);
    cuDeviceGetMemPool(out: Out<Handle>, dev: i32) => out.set(d.pools.current_pool(dev)?);
    cuDeviceSetMemPool(dev: i32, pool: Handle) => d.pools.set_current_pool(dev, pool);
    cuMemPoolCreate(out: Out<Handle>, properties: *const CUmemPoolProps) =>
        // SAFETY: the caller's promise about `properties` is the same.
        out.set(unsafe { d.pools.create(properties) }?);
    cuMemPoolDestroy(pool: Handle) => d.pools.destroy(pool);
    cuMemPoolTrimTo(pool: Handle, keep: u64) => d.pools.trim(pool, keep);
    cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: *const c_void) =>
        // SAFETY: the caller's promise about `value` is the same.
        unsafe { d.pools.set_attribute(pool, attribute, value) };
    cuDeviceGraphMemTrim(dev: i32) => d.pools.trim_graphs(dev);
    // Whether the next three are safe beside a capture is not known, so the simulation takes the worse case.
    cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: *mut c_void) =>
        // SAFETY: the caller's promise about `value` is the same.
        d.forbid_during_captures().and_then(|()| unsafe { d.pools.attribute(pool, attribute, value) });
    cuDeviceGetGraphMemAttribute(dev: i32, attribute: u32, out: Out<u64>) =>
        d.forbid_during_captures().and_then(|()| out.set(d.pools.graph_attribute(dev, attribute)?));
    cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) =>
        d.memory_info().and_then(|memory| free.offer(memory.free).and(total.offer(memory.total)));

    cuMemAlloc_v2(out: Out<u64>, bytes: usize) => out.set(d.allocate(bytes)?);
    cuMemAllocAsync(out: Out<u64>, bytes: usize, stream: Handle) => out.set(d.allocate_on(bytes, None, stream)?);
    cuMemAllocFromPoolAsync(out: Out<u64>, bytes: usize, pool: Handle, stream: Handle) =>
        out.set(d.allocate_on(bytes, Some(pool), stream)?);
    cuMemFree_v2(address: u64) => d.free(address);
    cuMemFreeAsync(address: u64, stream: Handle) => d.free_on(address, stream);
    cuMemHostAlloc(out: Out<*mut c_void>, bytes: usize, _flags: u32) => out.set(d.allocate_pinned(bytes)?);
    cuMemAllocHost_v2(out: Out<*mut c_void>, bytes: usize) => out.set(d.allocate_pinned(bytes)?);
    cuMemFreeHost(address: HostAddress) => d.free_pinned(address);
    cuMemsetD8_v2(to: u64, value: u8, bytes: usize) => d.transfer(Fill { to, value, bytes });
    cuMemcpyHtoD_v2(to: u64, from: HostAddress, bytes: usize) => d.transfer(ToDevice { to, from, bytes });
    cuMemcpyDtoH_v2(to: HostAddress, from: u64, bytes: usize) => d.transfer(ToHost { to, from, bytes });
    cuMemcpyDtoD_v2(to: u64, from: u64, bytes: usize) => d.transfer(OnDevice { to, from, bytes });
    cuMemsetD8Async(to: u64, value: u8, bytes: usize, stream: Handle) =>
        d.transfer_on(Fill { to, value, bytes }, stream);
    cuMemcpyHtoDAsync_v2(to: u64, from: HostAddress, bytes: usize, stream: Handle) =>
        d.transfer_on(ToDevice { to, from, bytes }, stream);
    cuMemcpyDtoHAsync_v2(to: HostAddress, from: u64, bytes: usize, stream: Handle) =>
        d.transfer_on(ToHost { to, from, bytes }, stream);
    cuMemcpyDtoDAsync_v2(to: u64, from: u64, bytes: usize, stream: Handle) =>
        d.transfer_on(OnDevice { to, from, bytes }, stream);
    cuMemcpyPeerAsync(to: u64, _target: Handle, from: u64, _source: Handle, bytes: usize, stream: Handle) =>
        d.transfer_on(OnDevice { to, from, bytes }, stream);

    @look_ups
    cuCtxGetCurrent(out: Out<Handle>) for Handle::NULL => Ok(d.current_handle().0), |handle| out.set(Handle(handle));
    cuDevicePrimaryCtxGetState(dev: i32, flags: Out<u32>, active: Out<i32>) for Handle(dev as u64) =>
        Ok(d.primary(dev)?.is_some().into()), |is_active| active.set(is_active as i32).and(flags.set(0));
    cuCtxGetId(context: Handle, out: Out<u64>) for context => Ok(d.context(context)?.id), |id| out.set(id);
    cuStreamIsCapturing(stream: Handle, out: Out<u32>) for stream =>
        d.capture_status(stream).map(u64::from), |status| out.set(status as u32);
}
