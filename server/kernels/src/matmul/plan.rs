//! Runs the tasks of several products in one parallel loop.

use crate::{
    Cpu,
    memory::{Disjoint, Line, Scratch},
};

/// One product, cut into tasks. Its input may first be packed once for all threads, by tasks of their own.
pub trait Plan: Sync {
    fn shared_lines(&self) -> usize {
        0
    }

    fn packing_tasks(&self) -> usize {
        0
    }

    /// Writes this task's own part of the `shared_lines`.
    fn pack_shared(&self, _task: usize, _shared: &Disjoint<Line>, _scratch: &mut Scratch) {}

    fn tasks(&self) -> usize;

    /// The `tasks()` labels from `first_label` on are this product's alone, for `Scratch::labelled`.
    fn run(&self, task: usize, first_label: usize, shared: &[Line], scratch: &mut Scratch);
}

pub fn run_all<P: Plan>(cpu: &mut Cpu, plans: &[P]) {
    if plans.is_empty() {
        return;
    }
    let lines = Numbering::of(plans, P::shared_lines);
    let shared = cpu.packed_input.lines(lines.total());
    let packing_tasks = Numbering::of(plans, P::packing_tasks);
    if packing_tasks.total() > 0 {
        let mut rest = &mut *shared;
        let parts: Vec<_> = plans
            .iter()
            .map(|plan| Disjoint::new(rest.split_off_mut(..plan.shared_lines()).expect("the lines were counted")))
            .collect();
        cpu.pool.run(packing_tasks.total(), |task, scratch| {
            let (plan, first) = packing_tasks.find(task);
            plans[plan].pack_shared(task - first, &parts[plan], scratch);
        });
    }
    let tasks = Numbering::of(plans, P::tasks);
    cpu.pool.run(tasks.total(), |task, scratch| {
        let (plan, first) = tasks.find(task);
        plans[plan].run(task - first, first, &shared[lines.0[plan]..lines.0[plan + 1]], scratch);
    });
}

/// Where each plan's things start when they are numbered through all plans, and where the last plan's end.
struct Numbering(Vec<usize>);

impl Numbering {
    fn of<P>(plans: &[P], count: impl Fn(&P) -> usize) -> Self {
        let mut starts = vec![0; plans.len() + 1];
        for (index, plan) in plans.iter().enumerate() {
            starts[index + 1] = starts[index] + count(plan);
        }
        Self(starts)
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
