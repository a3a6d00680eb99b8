//! Memory for weights, caches and activations.

use std::{io, marker::PhantomData, ops::Range, slice, sync::Arc};

use bytemuck::{Pod, Zeroable};
use memmap2::{MmapMut, MmapOptions, MmapRaw};

/// The values in a [`Line`].
pub const LINE: usize = 16;

/// One cache line of float32.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Line(pub [f32; LINE]);

/// Aligned space that only grows, so that a steady step allocates nothing. It holds whatever its last user left.
#[derive(Default)]
pub struct Buffer(Vec<Line>);

impl Buffer {
    pub fn lines(&mut self, count: usize) -> &mut [Line] {
        if self.0.len() < count {
            self.0.resize(count, Line::zeroed());
        }
        &mut self.0[..count]
    }

    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        &mut bytemuck::cast_slice_mut(self.lines(count.div_ceil(LINE)))[..count]
    }

    /// What was written through `floats`.
    pub fn written(&self, count: usize) -> &[f32] {
        &bytemuck::cast_slice(&self.0)[..count]
    }
}

/// One thread's space for its tasks.
#[derive(Default)]
pub struct Scratch {
    buffer: Buffer,
    label: Option<usize>,
}

impl Scratch {
    pub fn floats(&mut self, count: usize) -> &mut [f32] {
        self.forget();
        self.buffer.floats(count)
    }

    /// Some lines, and whether they are as this thread's last task of the same loop left them, under the same label.
    pub fn labelled(&mut self, label: usize, count: usize) -> (&mut [Line], bool) {
        (self.buffer.lines(count), self.label.replace(label) == Some(label))
    }

    pub fn forget(&mut self) {
        self.label = None;
    }
}

/// Zeroed memory that is taken as it is written, a huge page at a time: a decode step reads all weights and cached keys
/// once, and would otherwise miss the TLB every 4 KiB.
pub fn reserve(bytes: usize) -> io::Result<MmapMut> {
    let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon()?;
    #[cfg(target_os = "linux")]
    {
        // Only advice: a kernel without transparent huge pages refuses it, and works all the same.
        let _ = map.advise(memmap2::Advice::HugePage);
    }
    Ok(map)
}

/// Lays weights end to end, so that small ones share huge pages.
#[derive(Default)]
pub struct Arena {
    current: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    const CHUNK_BYTES: usize = 256 << 20;

    /// Zeroed, and aligned to a cache line.
    pub fn allocate(&mut self, bytes: usize) -> io::Result<Region> {
        let chunk = match &self.current {
            Some(chunk) if self.used + bytes <= chunk.len() => Arc::clone(chunk),
            _ => {
                let chunk = Arc::new(MmapRaw::from(reserve(bytes.max(Self::CHUNK_BYTES))?));
                self.used = 0;
                Arc::clone(self.current.insert(chunk))
            }
        };
        let start = self.used;
        self.used = (start + bytes).next_multiple_of(size_of::<Line>());
        Ok(Region { chunk, start, bytes })
    }
}

/// A part of an arena that nothing else refers to.
pub struct Region {
    chunk: Arc<MmapRaw>,
    start: usize,
    bytes: usize,
}

impl Region {
    pub fn get<T: Pod>(&self) -> &[T] {
        // SAFETY: the range is inside the mapping, which `chunk` keeps alive, and belongs to this region alone.
        bytemuck::cast_slice(unsafe { slice::from_raw_parts(self.chunk.as_ptr().add(self.start), self.bytes) })
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        // SAFETY: as in `get`, and `self` is borrowed uniquely.
        let bytes = unsafe { slice::from_raw_parts_mut(self.chunk.as_mut_ptr().add(self.start), self.bytes) };
        bytemuck::cast_slice_mut(bytes)
    }
}

/// A slice that several threads write at once, each to its own parts.
pub struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: it hands out nothing but `&mut [T]`, under the contract of `part`.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No two parts that are alive at the same time may overlap.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive use")]
    pub unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller keeps it exclusive.
        unsafe { slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// For prefetching only.
    #[inline(always)]
    pub fn address(&self, index: usize) -> *const T {
        self.start.wrapping_add(index)
    }
}
