//! Writes the form that `panels.rs` describes.

use std::{array::from_fn, cmp::Reverse, io};

use half::bf16;

use super::{
    BLOCK, Bf16Dots, Bf16Panels, Dots, PART, dispatch_dots,
    panels::{GROUPS, PARTS, part_bytes},
    words::{SHUFFLE_BYTES, Table, Words, byte_of_word},
};
use crate::{
    Cpu,
    memory::Disjoint,
    simd::{Simd, prefetch},
    tile::stream_stride,
};

/// The widest panel's group.
const LARGEST_GROUP: usize = 64;
/// The table, and whether to compress at all, are decided from at most this many blocks.
const SAMPLED_BLOCKS: usize = 128;
/// A raw group is kept beside its 12 bits a weight, so with a quarter of them nothing would be saved.
const MOST_RAW_GROUPS: f32 = 0.2;

/// The words of one block, in the order that its instructions want, and room to spare if the panel is narrow.
type Block = [u16; GROUPS * LARGEST_GROUP];

impl Bf16Panels {
    /// `panels` has the weight rows of each panel.
    pub fn pack(cpu: &mut Cpu, dots: Bf16Dots, panels: &[Vec<&[bf16]>], inputs: usize) -> io::Result<Self> {
        let (width, blocks) = (cpu.isa.panel(), inputs.div_ceil(BLOCK));
        let table = dispatch_dots!(dots, |dots| choose_table(dots, panels, blocks));
        let stream_stride = table.map_or(0, |_| stream_stride::<u8>(panels.len() * blocks * part_bytes(width)));
        let mut streams = cpu.weights.allocate(PARTS * stream_stride)?;
        let mut masks = cpu.weights.allocate(panels.len() * blocks * size_of::<u16>())?;
        let (bytes, all_masks) = (Disjoint::new(streams.get_mut::<u8>()), masks.get_mut::<u16>());
        match &table {
            None => all_masks.fill(u16::MAX),
            Some(table) => cpu.pool.for_each_chunk(all_masks, blocks, |panel, masks, _| {
                let length = blocks * part_bytes(width);
                let place = |stream| stream * stream_stride + panel * length;
                // SAFETY: each panel has its own stretch of each stream.
                let parts = from_fn(|stream| unsafe { bytes.part(place(stream)..place(stream) + length) });
                dispatch_dots!(dots, |dots| encode(dots, table, &panels[panel], parts, masks));
            }),
        }

        let masks_of = |panel: usize| &all_masks[panel * blocks..][..blocks];
        let mut raw_before = cpu.weights.allocate((panels.len() + 1) * size_of::<usize>())?;
        let before = raw_before.get_mut::<usize>();
        for panel in 0..panels.len() {
            before[panel + 1] =
                before[panel] + masks_of(panel).iter().map(|mask| mask.count_ones()).sum::<u32>() as usize;
        }
        let mut raw = cpu.weights.allocate(before[panels.len()] * 2 * width * size_of::<u16>())?;
        let words = Disjoint::new(raw.get_mut::<u16>());
        cpu.pool.run(panels.len(), |panel, _| {
            // SAFETY: the panels' raw groups lie end to end.
            let own = unsafe { words.part(before[panel] * 2 * width..before[panel + 1] * 2 * width) };
            dispatch_dots!(dots, |dots| copy_raw(dots, &panels[panel], masks_of(panel), own));
        });
        Ok(Self { dots, blocks, width, table: table.unwrap_or_default(), streams, masks, raw_before, raw })
    }
}

/// Gathers these parts of a block, padded with zeros.
#[inline(always)]
fn gather<D: Dots>(columns: &[&[bf16]], block: usize, parts: std::ops::Range<usize>, words: &mut Block) {
    let part_len = PART * D::Simd::PANEL;
    for column in 0..D::Simd::PANEL {
        let weights = columns.get(column).map_or(&[][..], |weights| &weights[block * BLOCK..]);
        prefetch(weights.as_ptr().wrapping_add(4 * BLOCK));
        let mut put = |weights: &[bf16; BLOCK]| {
            for part in parts.clone() {
                for step in (0..PART).step_by(2) {
                    let pair = bytemuck::cast_slice(&weights[part * PART + step..][..2]);
                    words[part * part_len + D::place(step, column)..][..2].copy_from_slice(pair);
                }
            }
        };
        match weights.first_chunk() {
            Some(whole) => put(whole),
            None => put(&from_fn(|step| weights.get(step).copied().unwrap_or_default())),
        }
    }
}

/// The commonest high bytes, if they are common enough.
#[inline(always)]
fn choose_table<D: Dots>(_dots: D, panels: &[Vec<&[bf16]>], blocks: usize) -> Option<Table> {
    let (total, width) = (panels.len() * blocks, 2 * D::Simd::PANEL);
    if !D::Simd::DECODES || total == 0 {
        return None;
    }
    let (samples, mut words) = (total.min(SAMPLED_BLOCKS), [0; GROUPS * LARGEST_GROUP]);
    let mut highs = Vec::with_capacity(samples * GROUPS * width);
    for sample in 0..samples {
        // Moving on by one each time keeps the samples from all falling at the same depth.
        let index = sample * total / samples + sample % (total / samples);
        gather::<D>(&panels[index / blocks], index % blocks, 0..PARTS, &mut words);
        highs.extend(words[..GROUPS * width].iter().map(|word| (word >> 8) as u8));
    }
    let mut counts = [0; 256];
    highs.iter().for_each(|&high| counts[usize::from(high)] += 1);
    let mut ranking: [u8; 256] = from_fn(|high| high as u8);
    ranking.sort_by_key(|&high| Reverse(counts[usize::from(high)]));
    let table: Table = from_fn(|code| ranking[code]);
    let has_code: [bool; 256] = from_fn(|high| table.contains(&(high as u8)));
    let raw = highs.chunks(width).filter(|group| !group.iter().all(|&high| has_code[usize::from(high)])).count();
    (raw as f32 <= MOST_RAW_GROUPS * (samples * GROUPS) as f32).then_some(table)
}

/// Writes a panel's stretch of each stream, and marks the groups that cannot be decoded from it.
#[inline(always)]
fn encode<D: Dots>(_dots: D, table: &Table, columns: &[&[bf16]], streams: [&mut [u8]; PARTS], masks: &mut [u16]) {
    const RUN: usize = SHUFFLE_BYTES / 2;
    let (width, mut words) = (2 * D::Simd::PANEL, [0; GROUPS * LARGEST_GROUP]);
    for (block, mask) in masks.iter_mut().enumerate() {
        gather::<D>(columns, block, 0..PARTS, &mut words);
        for (part, words) in words.chunks_exact(2 * width).take(PARTS).enumerate() {
            // The low bytes of the two groups, and their codes.
            let mut planes = [[0; LARGEST_GROUP]; 3];
            for (half, words) in words.chunks_exact(width).enumerate() {
                let (mut highs, mut codes) = ([0; LARGEST_GROUP], [u8::MAX; LARGEST_GROUP]);
                for word in 0..width {
                    (planes[half][word], highs[word]) = (words[word] as u8, (words[word] >> 8) as u8);
                }
                // Comparing with each entry vectorizes, and a look-up by the high byte would not.
                for (code, &entry) in (0..).zip(table) {
                    for word in 0..width {
                        codes[word] = if highs[word] == entry { code } else { codes[word] };
                    }
                }
                let is_raw = codes[..width].iter().fold(false, |any, &code| any | (code == u8::MAX));
                *mask |= u16::from(is_raw) << (2 * part + half);
                planes[2].iter_mut().zip(codes).for_each(|(pair, code)| *pair |= (code & 15) << (4 * half));
            }
            let to = &mut streams[part][block * 3 * width..][..3 * width];
            for (to, plane) in to.chunks_exact_mut(width).zip(planes) {
                prefetch(to.as_ptr().wrapping_add(12 * width));
                for first in (0..width).step_by(RUN) {
                    to[byte_of_word(first, D::Simd::PANEL)..][..RUN].copy_from_slice(&plane[first..][..RUN]);
                }
            }
        }
    }
}

#[inline(always)]
fn copy_raw<D: Dots>(_dots: D, columns: &[&[bf16]], masks: &[u16], mut raw: &mut [u16]) {
    let (width, mut words) = (2 * D::Simd::PANEL, [0; GROUPS * LARGEST_GROUP]);
    for (block, &mask) in masks.iter().enumerate().filter(|&(_, &mask)| mask != 0) {
        let groups = mask.trailing_zeros() as usize..GROUPS - mask.leading_zeros() as usize;
        gather::<D>(columns, block, groups.start / 2..groups.end.div_ceil(2), &mut words);
        for group in groups.filter(|group| mask >> group & 1 == 1) {
            let to = raw.split_off_mut(..width).expect("the masks count the raw groups");
            to.copy_from_slice(&words[group * width..][..width]);
        }
    }
}
