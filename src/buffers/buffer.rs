//! What the helpers need to know of a buffer.

use std::any::{TypeId, type_name};
use std::fmt;

use cudarc::driver::{CudaSlice, CudaView, DeviceRepr, PinnedHostSlice, ValidAsZeroBits};

/// What a buffer may hold: the numbers that cudarc can copy and allocate.
pub trait Element: DeviceRepr + ValidAsZeroBits + Copy + 'static {}

impl<T: DeviceRepr + ValidAsZeroBits + Copy + 'static> Element for T {}

/// Anything that can go in a bucket. Buffers of several element types go together as `&dyn Buffer`.
pub trait Buffer {
    /// Only buffers of one kind share a bucket.
    fn kind(&self) -> Kind;

    /// The size, of indices and values together if it is sparse.
    fn size_in_bytes(&self) -> usize;

    /// The dimensions, row-major. A plain slice has one.
    fn shape(&self) -> Vec<usize>;
}

/// A buffer whose elements lie side by side.
pub trait Dense: Buffer {
    /// What it holds.
    type Element: Element;

    /// Where that is.
    fn memory(&self) -> Memory<'_, Self::Element>;
}

/// The elements of a [`Dense`] buffer.
#[derive(Debug)]
#[non_exhaustive]
pub enum Memory<'a, T> {
    /// In ordinary host memory.
    Host(&'a [T]),
    /// In pinned host memory, from which a copy does not block.
    Pinned(&'a PinnedHostSlice<T>),
    /// On a GPU.
    Device(CudaView<'a, T>),
}

impl<T> Memory<'_, T> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Host(slice) => slice.len(),
            Self::Pinned(slice) => slice.len(),
            Self::Device(view) => view.len(),
        }
    }
}

/// Elements on a GPU: the original if no copy was needed, as with `Cow`.
#[derive(Debug)]
pub enum OnDevice<'a, T> {
    /// The input itself.
    Borrowed(CudaView<'a, T>),
    /// A new allocation.
    Owned(CudaSlice<T>),
}

impl<T> OnDevice<'_, T> {
    /// For cudarc's launches and copies.
    pub fn as_view(&self) -> CudaView<'_, T> {
        match self {
            Self::Borrowed(view) => view.slice(..),
            Self::Owned(slice) => slice.as_view(),
        }
    }
}

/// A buffer's element type, and whether it is on a GPU and sparse; not which GPU. It shows as `cuda sparse f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Kind {
    element: TypeId,
    name: &'static str,
    is_cuda: bool,
    is_sparse: bool,
}

impl Kind {
    /// Dense, on the host.
    pub fn host<T: 'static>() -> Self {
        Self { element: TypeId::of::<T>(), name: type_name::<T>(), is_cuda: false, is_sparse: false }
    }

    /// Dense, on a GPU.
    pub fn cuda<T: 'static>() -> Self {
        Self { is_cuda: true, ..Self::host::<T>() }
    }

    /// The same, but sparse.
    #[must_use]
    pub fn sparse(self) -> Self {
        Self { is_sparse: true, ..self }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = if self.is_cuda { "cuda" } else { "cpu" };
        write!(f, "{place} {}{}", if self.is_sparse { "sparse " } else { "" }, self.name)
    }
}

macro_rules! slices {
    ($($slice:ty: $kind:ident, |$this:ident| $memory:expr;)*) => {$(
        impl<T: Element> Buffer for $slice {
            fn kind(&self) -> Kind {
                Kind::$kind::<T>()
            }

            fn size_in_bytes(&self) -> usize {
                self.memory().len() * size_of::<T>()
            }

            fn shape(&self) -> Vec<usize> {
                vec![self.memory().len()]
            }
        }

        impl<T: Element> Dense for $slice {
            type Element = T;

            fn memory(&self) -> Memory<'_, T> {
                let $this = self;
                $memory
            }
        }
    )*};
}

slices! {
    [T]: host, |slice| Memory::Host(slice);
    Vec<T>: host, |vec| Memory::Host(vec);
    PinnedHostSlice<T>: host, |slice| Memory::Pinned(slice);
    CudaSlice<T>: cuda, |slice| Memory::Device(slice.as_view());
    CudaView<'_, T>: cuda, |view| Memory::Device(view.slice(..));
    OnDevice<'_, T>: cuda, |buffer| Memory::Device(buffer.as_view());
}

macro_rules! pointers {
    ($($pointer:ty),*) => {$(
        impl<B: Buffer + ?Sized> Buffer for $pointer {
            fn kind(&self) -> Kind {
                B::kind(self)
            }

            fn size_in_bytes(&self) -> usize {
                B::size_in_bytes(self)
            }

            fn shape(&self) -> Vec<usize> {
                B::shape(self)
            }
        }

        impl<B: Dense + ?Sized> Dense for $pointer {
            type Element = B::Element;

            fn memory(&self) -> Memory<'_, B::Element> {
                B::memory(self)
            }
        }
    )*};
}

pointers!(&B, Box<B>);
