//! One rank's part of a LoRA adapter. `text_gen.backends.lora` cuts it to the matrices, and explains an update.

use std::{
    collections::HashMap,
    io, ptr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use crate::{
    Matrix,
    matmul::Update,
    memory::{Arena, Line},
};

/// `b * a` is added to a matrix's weight rows from `first` on.
pub struct LowRank<'a> {
    pub first: usize,
    pub rank: usize,
    /// `[rank][input]`.
    pub a: &'a [f32],
    /// `[weight row][rank]`.
    pub b: &'a [f32],
}

pub struct MatrixUpdate<'a> {
    pub terms: Vec<LowRank<'a>>,
    pub scales: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
}

/// Matrices are known by their addresses.
pub struct Adapter {
    linears: HashMap<usize, Update>,
    tables: HashMap<usize, TableUpdate>,
    /// Held so that no other matrix can come to have one of those addresses.
    matrices: Vec<Arc<Matrix>>,
    memory: Arena,
}

impl Adapter {
    pub fn new() -> io::Result<Self> {
        // A step reads the same place of several adapters at once. These offsets put those in different cache sets.
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let mut memory = Arena::default();
        memory.allocate(MADE.fetch_add(1, Ordering::Relaxed) % 32 * 67 * size_of::<Line>())?;
        Ok(Self { linears: HashMap::new(), tables: HashMap::new(), matrices: Vec::new(), memory })
    }

    /// Unless it is `exact`, the terms are kept in float16. Add matrices in the order in which a step uses them.
    pub fn add_linear(&mut self, matrix: &Arc<Matrix>, update: &MatrixUpdate, exact: bool) -> io::Result<()> {
        self.linears.insert(address(matrix), Update::pack(&mut self.memory, matrix, update, exact)?);
        self.matrices.push(Arc::clone(matrix));
        Ok(())
    }

    /// `b` is that of the one term, if there is one. It can be large, and several tables may share it.
    pub fn add_table(&mut self, table: &Arc<Matrix>, update: &MatrixUpdate, b: Arc<[f32]>) {
        let (rank, a) = update.terms.first().map_or((0, Vec::new()), |term| (term.rank, term.a.to_vec()));
        assert!(update.terms.len() <= 1 && a.len() == rank * table.inputs() && b.len() == rank * table.outputs());
        assert!(update.bias.is_none() && update.scales.is_none_or(|scales| scales.len() == table.inputs()));
        self.tables.insert(address(table), TableUpdate { rank, a, b, scales: update.scales.map(<[f32]>::to_vec) });
        self.matrices.push(Arc::clone(table));
    }

    pub(crate) fn of_linear(&self, matrix: &Matrix) -> Option<&Update> {
        self.linears.get(&address(matrix))
    }

    /// `values` hold that row of the table.
    pub(crate) fn update_row(&self, table: &Matrix, row: usize, values: &mut [f32]) {
        let Some(TableUpdate { rank, a, b, scales }) = self.tables.get(&address(table)) else { return };
        values.iter_mut().zip(scales.iter().flatten()).for_each(|(value, scale)| *value *= scale);
        for (a, b) in a.chunks_exact(values.len()).zip(&b[row * rank..]) {
            values.iter_mut().zip(a).for_each(|(value, a)| *value += a * b);
        }
    }
}

/// A step reads one row of `b` for each token, so nothing is gained by packing it.
struct TableUpdate {
    rank: usize,
    a: Vec<f32>,
    b: Arc<[f32]>,
    scales: Option<Vec<f32>>,
}

fn address(matrix: &Matrix) -> usize {
    ptr::from_ref(matrix).addr()
}
