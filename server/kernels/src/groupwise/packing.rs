//! From a file's rows to panels, with no more than one panel unpacked at a time.

use std::{io, ops::Range};

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    ByteArray, CHUNK, Groupwise, GroupwisePanels, GroupwiseRows, Levels, QUADS, SMALLEST_GROUP,
    coding::Coding,
    layout::Layout,
    panels::Blocks,
    source::{COLUMNS, PlaneReader, Words},
    unrolled, with_bits,
};
use crate::{Cpu, Dtype, Element, element::with_element, memory::Disjoint, simd::dispatch};

/// The number of a `GroupwiseRows`, and that of a row in it.
pub type Row = (usize, usize);

impl GroupwisePanels {
    /// `block_indices` has the block of each input, if they are scattered.
    pub fn pack<'a>(
        cpu: &mut Cpu,
        form: Groupwise,
        (parts, panels): (&[GroupwiseRows<'a>], &[Vec<Row>]),
        inputs: usize,
        block_indices: Option<&[u32]>,
    ) -> io::Result<Self> {
        assert!(form.block.is_power_of_two() && form.block >= SMALLEST_GROUP);
        assert!(form.bits == 4 || !matches!(form.levels, Levels::Table(_)));
        assert!(matches!((form.group, form.multiplier_bits), (None | Some(16 | 32), 4 | 8)));
        let blocks = block_indices.map_or(Blocks::InOrder, |indices| arrange(&form, indices));
        let count = match &blocks {
            Blocks::Scattered(indices) => indices.iter().max().map_or(0, |&last| last as usize + 1),
            _ => inputs.div_ceil(form.block),
        };
        parts.iter().for_each(|part| check(&form, part, inputs, count));
        let is_fp8 = matches!(form.levels, Levels::Fp8);
        let scales = |&(part, row): &Row| parts[part].scales.items::<4>(row, count);
        let has_only_scales = form.scale_dtype == Dtype::F32 && !form.offsets && !form.zero_points;
        let shares_scales = is_fp8
            && has_only_scales
            && panels.iter().all(|rows| rows.iter().all(|row| scales(row).eq(scales(&rows[0]))));

        let (isa, width) = (cpu.isa, cpu.isa.panel());
        let layout = Layout::new(&form, [width, panels.len(), inputs, count], shares_scales);
        let order = if let Blocks::Sorted(order) = &blocks { Some(&order[..]) } else { None };
        let readers =
            |part: &GroupwiseRows<'a>| part.planes.iter().map(|&one| PlaneReader::new(one, inputs, order)).collect();
        let readers: Vec<Vec<_>> = parts.iter().map(readers).collect();
        let mut bytes = cpu.weights.allocate(layout.bytes())?;
        let (to, mut row_scales) = (Disjoint::new(bytes.get_mut()), vec![1.0; panels.len() * width]);
        cpu.pool.for_each_chunk(&mut row_scales, width, |panel, row_scales, scratch| {
            // SAFETY: each panel has its own part of each stream, and one task.
            let own = |range| unsafe { to.part(range) };
            let (block_records, group_records) = (own(layout.blocks(panel)), own(layout.groups(panel)));
            for (column, &(part, row)) in panels[panel].iter().enumerate() {
                put_blocks(&form, &layout, &parts[part], [row, column], block_records);
                put_groups(&form, &layout, &parts[part], [row, column], group_records);
                if let Some(scale) = parts[part].row_scales.and_then(|scales| scales.items(row, 1).next()) {
                    row_scales[column] = f32::from_ne_bytes(scale);
                }
            }
            let mut pieces: Vec<_> = (0..form.bits).map(|piece| own(layout.piece(panel, piece))).collect();
            let mut first = 0;
            for rows in panels[panel].chunk_by(|a, b| a.0 == b.0).flat_map(|rows| rows.chunks(COLUMNS)) {
                let (planes, rows) = (&readers[rows[0].0], rows[0].1..rows[0].1 + rows.len());
                let words =
                    cast_slice_mut(scratch.floats(COLUMNS * planes.iter().map(PlaneReader::words).sum::<usize>()));
                let nans = dispatch!(isa, |_simd| put_codes(&layout, planes, &rows, first, words, &mut pieces));
                for (scale, nans) in row_scales[first..][..rows.len()].iter_mut().zip(nans) {
                    // Products decode FP8's NaN as a number, which would hide a damaged file.
                    if is_fp8 && nans != 0 {
                        *scale = f32::NAN;
                    }
                }
                first += rows.len();
            }
        });
        let coding = Coding::new(&form, cpu.integer_dots, cpu.exact || matches!(blocks, Blocks::Scattered(_)));
        let row_scales = row_scales.iter().any(|&scale| scale != 1.0).then_some(row_scales);
        Ok(Self { bytes, form, layout, dots: cpu.integer_dots, coding, blocks, row_scales })
    }
}

/// Sorts scattered blocks if that leaves each where a block in order would be.
fn arrange(form: &Groupwise, indices: &[u32]) -> Blocks {
    let mut order: Vec<u32> = (0..).take(indices.len()).collect();
    order.sort_by_key(|&k| indices[k as usize]);
    if form.group.is_none() && order.iter().enumerate().all(|(at, &k)| indices[k as usize] as usize == at / form.block)
    {
        return Blocks::Sorted(order);
    }
    let mut padded = indices.to_vec();
    padded.resize(indices.len().next_multiple_of(CHUNK), 0);
    Blocks::Scattered(padded)
}

fn check(form: &Groupwise, part: &GroupwiseRows, inputs: usize, blocks: usize) {
    let (floats, groups) = (form.scale_dtype.bytes(), form.group.map(|group| inputs.div_ceil(group)));
    let fits = |array: Option<ByteArray>, least: Option<usize>, size: usize| match (array, least) {
        (Some(ByteArray { shape, .. }), Some(least)) => {
            shape[0] == part.scales.shape[0] && shape[1] >= least && shape[2] == size
        }
        (array, least) => array.is_none() && least.is_none(),
    };
    assert!(part.planes.iter().all(|plane| plane.data.shape[0] == part.scales.shape[0]), "the planes differ in rows");
    assert!(part.planes.iter().map(|plane| plane.width).sum::<usize>() <= 8, "the planes are wider than a byte");
    assert!(fits(Some(part.scales), Some(blocks), floats), "the scales do not fit the form");
    assert!(fits(part.offsets, form.offsets.then_some(blocks), floats), "the offsets do not fit the form");
    assert!(fits(part.zero_points, form.zero_points.then_some(blocks), 1), "the zero points do not fit the form");
    assert!(fits(part.row_scales, form.row_scales.then_some(1), 4), "the row scales do not fit the form");
    let offset_groups = groups.filter(|_| form.offsets);
    assert!(
        fits(part.multipliers, groups, 1) && fits(part.offset_multipliers, offset_groups, 1),
        "the multipliers do not fit the form"
    );
}

/// Writes `rows` to the columns from `first` on. Of each it returns zero unless some code has FP8's bits for NaN.
#[inline(always)]
fn put_codes(
    layout: &Layout,
    planes: &[PlaneReader],
    rows: &Range<usize>,
    first: usize,
    words: &mut [Words],
    pieces: &mut [&mut [u8]],
) -> Words {
    let mut rest = &mut *words;
    for plane in planes {
        plane.transpose(rows, rest.split_off_mut(..plane.words()).expect("the words were counted"));
    }
    let mut nans = [0; COLUMNS];
    for chunk in 0..layout.chunks {
        let (mut codes, mut start, mut shift) = ([[0; COLUMNS]; QUADS], 0, 0);
        for plane in planes {
            plane.add_chunk(&words[start..], chunk, shift, &mut codes);
            (start, shift) = (start + plane.words(), shift + plane.width());
        }
        let place = 4 * (chunk * layout.width + first);
        with_bits!(pieces.len(), |BITS| unrolled!(BITS, |PIECE| {
            let (words, to) = (gathered::<BITS, PIECE>(&codes), &mut pieces[PIECE]);
            if BITS == 8 {
                for (nans, word) in nans.iter_mut().zip(words) {
                    *nans |= ((word & 0x7f7f_7f7f) + 0x0101_0101) & 0x8080_8080;
                }
            }
            let bytes: &[u8] = cast_slice(&words);
            // The usual length is a constant, which makes the write a few stores and not a call.
            match rows.len() {
                COLUMNS => to[place..][..bytes.len()].copy_from_slice(bytes),
                count => to[place..][..4 * count].copy_from_slice(&bytes[..4 * count]),
            }
        }));
    }
    nans
}

/// A piece of a chunk.
#[inline(always)]
fn gathered<const BITS: usize, const PIECE: usize>(codes: &[Words; QUADS]) -> Words {
    let mut words = [0; COLUMNS];
    for quad in 8 * PIECE / BITS..(8 * PIECE + 8).div_ceil(BITS) {
        let codes = &codes[quad % QUADS];
        let (first, end) = ((quad * BITS).max(8 * PIECE), ((quad + 1) * BITS).min(8 * PIECE + 8));
        let mask = u32::from_ne_bytes([u8::MAX >> (8 - (end - first)); 4]);
        for (word, code) in words.iter_mut().zip(codes) {
            *word |= ((code >> (first - quad * BITS)) & mask) << (first % 8);
        }
    }
    words
}

/// Copies a row's items to one place in each record of `size` bytes.
#[inline(always)]
fn put<const SIZE: usize>(
    items: impl ExactSizeIterator<Item = [u8; SIZE]>,
    records: &mut [u8],
    size: usize,
    place: usize,
) {
    assert!(place + SIZE <= size && items.len() * size <= records.len());
    for (index, item) in items.enumerate() {
        // SAFETY: the records were seen to hold all items.
        unsafe { records.get_unchecked_mut(index * size + place..index * size + place + SIZE) }.copy_from_slice(&item);
    }
}

fn put_blocks(form: &Groupwise, layout: &Layout, part: &GroupwiseRows, [row, column]: [usize; 2], records: &mut [u8]) {
    let place = with_element!(form.scale_dtype, |E| E::place(column, layout.width) * size_of::<E>());
    let place = if layout.shares_scales { 0 } else { place };
    for (floats, start) in [(Some(part.scales), 0), (part.offsets, layout.offsets)] {
        match (floats, form.scale_dtype) {
            (Some(floats), Dtype::F32) => {
                put(floats.items::<4>(row, layout.blocks), records, layout.block_bytes, start + place)
            }
            (Some(floats), _) => put(floats.items::<2>(row, layout.blocks), records, layout.block_bytes, start + place),
            (None, _) => {}
        }
    }
    if let Some(points) = part.zero_points {
        put(points.items::<1>(row, layout.blocks), records, layout.block_bytes, layout.zero_points + column);
    }
}

fn put_groups(form: &Groupwise, layout: &Layout, part: &GroupwiseRows, [row, column]: [usize; 2], records: &mut [u8]) {
    let Some(multipliers) = part.multipliers.map(|array| array.items::<1>(row, layout.groups)) else { return };
    match part.offset_multipliers.map(|array| array.items::<1>(row, layout.groups)) {
        Some(others) if form.multiplier_bits == 4 => {
            let pairs = multipliers.zip(others).map(|([low], [high])| [low | high << 4]);
            put(pairs, records, layout.group_bytes, column);
        }
        others => {
            put(multipliers, records, layout.group_bytes, column);
            if let Some(others) = others {
                put(others, records, layout.group_bytes, layout.width + column);
            }
        }
    }
}
