//! The memory that lasts between steps. `text_gen.layers.cache` decides how layers share it.

use std::io;

use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Cpu, Field, fields::FromField, memory::reserve};

/// How a key, a value or a latent is kept. Integers have one float32 scale for all of its numbers.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    Float32,
    Int16,
    Int8,
}

impl Storage {
    #[inline(always)]
    pub fn is_integer(self) -> bool {
        self != Self::Float32
    }

    #[inline(always)]
    pub fn item_bytes(self) -> usize {
        match self {
            Self::Float32 => 4,
            Self::Int16 => 2,
            Self::Int8 => 1,
        }
    }

    /// The integer that the largest number becomes.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        if self == Self::Int8 { i8::MAX.into() } else { i16::MAX.into() }
    }
}

impl FromField<'_> for Storage {
    fn from_field(field: &Field) -> Option<Self> {
        match <&str>::from_field(field)? {
            "float" => Some(Self::Float32),
            "int16" => Some(Self::Int16),
            "int8" => Some(Self::Int8),
            _ => None,
        }
    }
}

/// A layer has `size` bytes, from `offset` on, of each block in its group's table.
#[derive(Clone, Copy)]
pub struct Placement {
    pub group: usize,
    pub pool: usize,
    pub offset: usize,
    pub size: usize,
}

impl Placement {
    /// Says so unless it has just `needed` bytes, inside the blocks of one of `pools`.
    pub(crate) fn check(self, pools: &[BlockPool], needed: usize) -> Result<(), String> {
        let Self { pool, offset, size, .. } = self;
        if size == needed && pools.get(pool).is_some_and(|pool| offset + size <= pool.block_bytes()) {
            return Ok(());
        }
        Err(format!("a layer needs {needed} bytes inside each block, but has {size} from {offset} on in pool {pool}"))
    }
}

/// Blocks end to end, so that memory is taken from one end as the cache fills.
pub struct BlockPool {
    memory: MmapMut,
    block_bytes: usize,
}

impl BlockPool {
    pub fn new(blocks: usize, block_bytes: usize) -> io::Result<Self> {
        Ok(Self { memory: reserve(blocks * block_bytes)?, block_bytes })
    }

    pub(crate) fn copy_block(&mut self, cpu: &mut Cpu, source: usize, destination: usize) {
        if source != destination {
            let blocks = [source, destination].map(|block| block * self.block_bytes..(block + 1) * self.block_bytes);
            let [from, to] = self.memory.get_disjoint_mut(blocks).expect("the blocks are in the pool");
            cpu.pool.copy(from, to);
        }
    }

    pub(crate) fn block_bytes(&self) -> usize {
        self.block_bytes
    }

    pub(crate) fn elements<E: Pod>(&mut self) -> &mut [E] {
        bytemuck::cast_slice_mut(&mut self.memory)
    }
}
