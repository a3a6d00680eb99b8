//! The forms and rows of quantized checkpoints.

use pyo3::{buffer::PyBuffer, prelude::*};
use text_gen_kernels::{BitPlane, ByteArray, Groupwise, GroupwiseRows, Levels};

use crate::{arrays::bytes, device::parse_dtype};

/// `text_gen.layers.groupwise.Groupwise`.
#[derive(FromPyObject)]
pub struct GroupwiseForm {
    bits: usize,
    block: usize,
    scale_dtype: String,
    zero: i32,
    table: Option<[f32; 16]>,
    zero_points: bool,
    offsets: bool,
    group: Option<usize>,
    multiplier_bits: usize,
    row_scales: bool,
    wide_inputs: bool,
}

impl GroupwiseForm {
    pub fn parse(self) -> PyResult<Groupwise> {
        Ok(Groupwise {
            bits: self.bits,
            block: self.block,
            scale_dtype: parse_dtype(&self.scale_dtype)?,
            levels: self.table.map_or(Levels::Uniform { zero: self.zero }, Levels::Table),
            zero_points: self.zero_points,
            offsets: self.offsets,
            group: self.group,
            multiplier_bits: self.multiplier_bits,
            row_scales: self.row_scales,
            wide_inputs: self.wide_inputs,
        })
    }
}

/// `text_gen.layers.groupwise.BitPlane`.
#[derive(FromPyObject)]
struct PlaneFields {
    data: PyBuffer<u8>,
    width: usize,
    run: usize,
    flip: u8,
}

/// `text_gen.backends.cpu.packing.RowBytes`.
#[derive(FromPyObject)]
pub struct RowsFields {
    planes: Vec<PlaneFields>,
    scales: PyBuffer<u8>,
    zero_points: Option<PyBuffer<u8>>,
    offsets: Option<PyBuffer<u8>>,
    multipliers: Option<PyBuffer<u8>>,
    offset_multipliers: Option<PyBuffer<u8>>,
    row_scales: Option<PyBuffer<u8>>,
}

impl PlaneFields {
    fn view(&self) -> PyResult<BitPlane<'_>> {
        Ok(BitPlane { data: bytes(&self.data)?, width: self.width, run: self.run, flip: self.flip })
    }
}

impl RowsFields {
    pub fn view(&self) -> PyResult<GroupwiseRows<'_>> {
        Ok(GroupwiseRows {
            planes: self.planes.iter().map(PlaneFields::view).collect::<PyResult<_>>()?,
            scales: bytes(&self.scales)?,
            zero_points: optional(self.zero_points.as_ref())?,
            offsets: optional(self.offsets.as_ref())?,
            multipliers: optional(self.multipliers.as_ref())?,
            offset_multipliers: optional(self.offset_multipliers.as_ref())?,
            row_scales: optional(self.row_scales.as_ref())?,
        })
    }
}

fn optional(buffer: Option<&PyBuffer<u8>>) -> PyResult<Option<ByteArray<'_>>> {
    buffer.map(bytes).transpose()
}
