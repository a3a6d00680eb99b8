//! RMS normalization of groups of columns, of which a rank may hold only a part.

use std::ops::Range;

use crate::{
    BlockPool, Fields, Kernel,
    kernel::{Call, expect_widths},
    math::sum_pairs,
    memory::Disjoint,
    simd::dispatch,
};

/// `text_gen.layers.group_norm.Groups`.
struct Groups {
    size: usize,
    count: usize,
    first: usize,
    width: usize,
}

impl Groups {
    fn new(fields: &Fields) -> Result<Self, String> {
        let own: &Fields = fields.get("groups")?;
        Ok(Self {
            size: own.get("size")?,
            count: own.get("count")?,
            first: own.get("first")?,
            width: own.get("width")?,
        })
    }

    /// The groups of which this rank has any column.
    fn own(&self) -> Range<usize> {
        if self.width == 0 { 0..0 } else { self.first / self.size..(self.first + self.width).div_ceil(self.size) }
    }

    /// Counted among this rank's columns.
    #[inline(always)]
    fn columns(&self, group: usize) -> Range<usize> {
        let edge = |group: usize| (group * self.size).saturating_sub(self.first).min(self.width);
        edge(group)..edge(group + 1)
    }
}

pub struct GroupSquares(Groups);

impl GroupSquares {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        Groups::new(fields).map(Self)
    }
}

impl Kernel for GroupSquares {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        expect_widths(operands, &[self.0.width]).and(Ok(self.0.count))
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, operands, .. }: Call, out: &mut [f32]) {
        let (isa, groups) = (cpu.isa, &self.0);
        cpu.pool.for_each_chunk(out, groups.count, |row, out, _| {
            dispatch!(isa, |_simd| {
                for (group, out) in out.iter_mut().enumerate() {
                    let x = &operands[0][row * groups.width..][groups.columns(group)];
                    *out = sum_pairs(x, x, |a, b| a * b);
                }
            });
        });
    }
}

pub struct GroupNorm {
    groups: Groups,
    /// For each of this rank's columns.
    weight: Vec<f32>,
    epsilon: f32,
}

impl GroupNorm {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let groups = Groups::new(fields)?;
        let weight = fields.get::<&[f32]>("weight")?.iter().copied().cycle().take(groups.width).collect();
        Ok(Self { groups, weight, epsilon: fields.get("epsilon")? })
    }
}

impl Kernel for GroupNorm {
    fn width(&self, operands: &[usize], _: &[BlockPool]) -> Result<usize, String> {
        let Groups { width, count, .. } = self.groups;
        expect_widths(operands, &[width, count][..operands.len().clamp(1, 2)]).and(Ok(width))
    }

    fn needs_all_rows(&self) -> bool {
        false
    }

    fn run(&mut self, Call { cpu, rows, operands, .. }: Call, out: &mut [f32]) {
        const VALUES_PER_TASK: usize = 4096;
        let (isa, groups, own, out) = (cpu.isa, &self.groups, self.groups.own(), Disjoint::new(out));
        let (items, per_task) = (rows * own.len(), VALUES_PER_TASK.div_ceil(groups.size));
        cpu.pool.run(items.div_ceil(per_task), |task, _| {
            dispatch!(isa, |_simd| {
                for item in task * per_task..items.min((task + 1) * per_task) {
                    let (row, group) = (item / own.len(), own.start + item % own.len());
                    let columns = groups.columns(group);
                    let range = row * groups.width + columns.start..row * groups.width + columns.end;
                    let x = &operands[0][range.clone()];
                    let squares = match operands.get(1) {
                        Some(squares) => squares[row * groups.count + group],
                        None => sum_pairs(x, x, |a, b| a * b),
                    };
                    let scale = 1.0 / (squares / groups.size as f32 + self.epsilon).sqrt();
                    // SAFETY: each group of each row is given out once.
                    let out = unsafe { out.part(range) };
                    for (out, (x, weight)) in out.iter_mut().zip(x.iter().zip(&self.weight[columns])) {
                        *out = x * scale * weight;
                    }
                }
            });
        });
    }
}
