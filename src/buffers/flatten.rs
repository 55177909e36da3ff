//! Many buffers into one on a GPU, and views of its parts.

use std::borrow::Borrow;
use std::sync::Arc;

use cudarc::driver::{CudaSlice, CudaStream, CudaView, DeviceSlice, DriverError};

use super::shaped::elements;
use super::{Buffer, Dense, Element, Memory, OnDevice, Shaped, Sparse, accumulate};
use crate::error::{Error, ErrorKind, Result};

/// `buffer` on the device of `stream`, copied there on that stream unless it is already in the stream's context.
///
/// From pinned memory the copy does not block the host.
pub fn to_device<'a, B: Dense + ?Sized>(
    stream: &Arc<CudaStream>,
    buffer: &'a B,
) -> Result<Shaped<OnDevice<'a, B::Element>>> {
    Shaped::new(gather(stream, vec![buffer.memory()])?, buffer.shape())
}

/// The elements of `buffers`, one after another, in one buffer on the device of `stream`.
///
/// Buffers that are all in ordinary host memory go in one copy. A lone one that is already there is not copied.
///
/// # Errors
/// If there are no buffers, or the driver refuses.
pub fn flatten_dense<'a, B: Dense + ?Sized + 'a>(
    stream: &Arc<CudaStream>,
    buffers: impl IntoIterator<Item = &'a B>,
) -> Result<OnDevice<'a, B::Element>> {
    gather(stream, buffers.into_iter().map(B::memory).collect())
}

/// Consecutive views of `flat` with the shapes of `like`. What is left over is ignored.
///
/// # Errors
/// If `flat` is too short, or is not on a GPU.
pub fn unflatten_dense<F: Dense>(
    flat: &F,
    like: impl IntoIterator<Item = impl Buffer>,
) -> Result<Vec<Shaped<CudaView<'_, F::Element>>>> {
    let Memory::Device(flat) = flat.memory() else {
        return Err(Error::invalid_input("only a buffer on a GPU can be unflattened"));
    };
    let shapes: Vec<_> = like.into_iter().map(|template| template.shape()).collect();
    let ends: Vec<_> =
        accumulate(shapes.iter().map(|shape| elements(shape)), usize::saturating_add).collect();
    if let Some(needed) = ends.last().filter(|&&needed| needed > flat.len()) {
        let len = flat.len();
        return Err(Error::invalid_input(format!(
            "the flat buffer has {len} elements, and {needed} are needed"
        )));
    }
    let view =
        |(shape, end): (Vec<usize>, usize)| Shaped::new(flat.slice(end - elements(&shape)..end), shape);
    shapes.into_iter().zip(ends).map(view).collect()
}

/// [`flatten_dense`] of the indices, and of the values. `buffers` may be owned, or a bucket of references.
#[allow(clippy::type_complexity)]
pub fn flatten_sparse<'a, I: Dense + 'a, V: Dense + 'a>(
    stream: &Arc<CudaStream>,
    buffers: &'a [impl Borrow<Sparse<I, V>>],
) -> Result<(OnDevice<'a, I::Element>, OnDevice<'a, V::Element>)> {
    let buffers = buffers.iter().map(Borrow::borrow);
    let indices = flatten_dense(stream, buffers.clone().map(Sparse::indices))?;
    Ok((indices, flatten_dense(stream, buffers.map(Sparse::values))?))
}

/// [`unflatten_dense`] of the indices, and of the values, paired up again with the shapes of `like`.
#[allow(clippy::type_complexity)]
pub fn unflatten_sparse<'a, I: Dense, V: Dense>(
    (indices, values): &'a (impl Dense<Element = I::Element>, impl Dense<Element = V::Element>),
    like: &[impl Borrow<Sparse<I, V>>],
) -> Result<Vec<Sparse<Shaped<CudaView<'a, I::Element>>, Shaped<CudaView<'a, V::Element>>>>> {
    let like = like.iter().map(Borrow::borrow);
    let indices = unflatten_dense(indices, like.clone().map(Sparse::indices))?;
    let values = unflatten_dense(values, like.clone().map(Sparse::values))?;
    let parts = indices.into_iter().zip(values).zip(like);
    Ok(parts.map(|((indices, values), like)| Sparse::new(indices, values, like.shape())).collect())
}

fn gather<'a, T: Element>(stream: &Arc<CudaStream>, parts: Vec<Memory<'a, T>>) -> Result<OnDevice<'a, T>> {
    let on_host = |part: &Memory<'a, T>| if let Memory::Host(slice) = part { Some(*slice) } else { None };
    let copied = match &parts[..] {
        [] => return Err(Error::invalid_input("there are no buffers to flatten")),
        [Memory::Device(view)] if view.stream().context() == stream.context() => {
            return Ok(OnDevice::Borrowed(view.slice(..)));
        }
        [Memory::Device(view)] => stream.clone_dtod(view),
        [Memory::Pinned(slice)] => stream.clone_htod(*slice),
        [Memory::Host(slice)] => stream.clone_htod(*slice),
        parts => match parts.iter().map(on_host).collect::<Option<Vec<_>>>() {
            Some(slices) => stream.clone_htod(&slices.concat()),
            None => copy_each(stream, parts),
        },
    };
    copied.map(OnDevice::Owned).map_err(|error| {
        let DriverError(name) = error;
        let message =
            format!("cannot copy to cuda:{}: {name:?} ({})", stream.context().ordinal(), name as u32);
        Error::new(ErrorKind::Driver(name as u32), message)
    })
}

fn copy_each<T: Element>(stream: &Arc<CudaStream>, parts: &[Memory<T>]) -> Result<CudaSlice<T>, DriverError> {
    let mut flat = stream.alloc_zeros(parts.iter().map(Memory::len).sum())?;
    let mut start = 0;
    for part in parts.iter().filter(|part| part.len() > 0) {
        let place = &mut flat.slice_mut(start..start + part.len());
        match part {
            Memory::Host(slice) => stream.memcpy_htod(*slice, place),
            Memory::Pinned(slice) => stream.memcpy_htod(*slice, place),
            Memory::Device(view) => stream.memcpy_dtod(view, place),
        }?;
        start += part.len();
    }
    Ok(flat)
}
