//! Runs the tasks of several products in one parallel loop.

use std::ops::Range;

use crate::{
    Cpu,
    memory::{Disjoint, Line, Scratch},
};

/// One product, cut into tasks. Its input may first be packed once for all threads, by tasks of their own.
pub trait Plan: Sync {
    /// Whether both pack the same input in the same way, so that one packing serves both.
    fn packs_as(&self, _other: &Self) -> bool {
        false
    }

    fn shared_lines(&self) -> usize {
        0
    }

    fn packing_tasks(&self) -> usize {
        0
    }

    /// Writes this task's own part of the `shared_lines`.
    fn pack_shared(&self, _task: usize, _shared: &Disjoint<Line>, _scratch: &mut Scratch) {}

    fn tasks(&self) -> usize;

    /// The `tasks()` labels from `first_label` on are for this product and those that pack as it does, for `Scratch::labelled`.
    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch);
}

pub fn run_all<P: Plan>(cpu: &mut Cpu, plans: &[P]) {
    if plans.is_empty() {
        return;
    }
    // The plan that packs each plan's input.
    let mut packers = vec![0; plans.len()];
    for index in 1..plans.len() {
        packers[index] = if plans[index].packs_as(&plans[index - 1]) { packers[index - 1] } else { index };
    }
    let of_packers = |count: fn(&P) -> usize| {
        Numbering::of((0..plans.len()).map(|index| if packers[index] == index { count(&plans[index]) } else { 0 }))
    };
    let (lines, packing_tasks) = (of_packers(P::shared_lines), of_packers(P::packing_tasks));
    let shared = cpu.packed_input.lines(lines.total());
    if packing_tasks.total() > 0 {
        let mut rest = &mut *shared;
        let parts: Vec<_> = (0..plans.len())
            .map(|plan| Disjoint::new(rest.split_off_mut(..lines.get(plan).len()).expect("the lines were counted")))
            .collect();
        cpu.pool.run(packing_tasks.total(), |task, scratch| {
            let (plan, first) = packing_tasks.find(task);
            plans[plan].pack_shared(task - first, &parts[plan], scratch);
        });
    }
    let tasks = Numbering::of(plans.iter().map(P::tasks));
    cpu.pool.run(tasks.total(), |task, scratch| {
        let (plan, first) = tasks.find(task);
        plans[plan].run(task - first, tasks.get(packers[plan]).start, &shared[lines.get(packers[plan])], scratch);
    });
}

/// Where each plan's things start when they are numbered through all plans, and where the last plan's end.
struct Numbering(Vec<usize>);

impl Numbering {
    fn of(counts: impl ExactSizeIterator<Item = usize>) -> Self {
        let mut starts = vec![0; counts.len() + 1];
        for (index, count) in counts.enumerate() {
            starts[index + 1] = starts[index] + count;
        }
        Self(starts)
    }

    fn get(&self, plan: usize) -> Range<usize> {
        self.0[plan]..self.0[plan + 1]
    }

    fn total(&self) -> usize {
        self.0[self.0.len() - 1]
    }

    /// The plan that has this number, and its first.
    fn find(&self, number: usize) -> (usize, usize) {
        let plan = self.0.partition_point(|&start| start <= number) - 1;
        (plan, self.0[plan])
    }
}
