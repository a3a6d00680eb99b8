//! Multi-head latent attention: every head attends to the same cached latent, which is both its key and its value.
//!
//! A context is cut into splits at fixed positions. Each pair of a tile of queries and a split is a task, and a query's
//! splits are joined in order. Prompts and decodes both go this way, so neither chunks nor threads change a bit.

mod entry;
mod head_linear;
mod split;

use std::ops::Range;

use entry::Entry;
pub use head_linear::HeadLinear;
use split::{Cache, MOST_QUERIES, SOFTMAX_ROWS, Split};

use crate::{
    BLOCK_SIZE, Batch, BlockPool, Cpu, Fields, Kernel, Norm, Placement,
    kernel::{Call, expect_widths},
    memory::{Buffer, Disjoint},
    simd::dispatch,
};

/// Positions in a split. Its latents then stay in a core's own cache for the next tile.
const SPLIT: usize = 8 * BLOCK_SIZE;
/// These two bound the scratch memory, and change no result.
const TILES_AT_ONCE: usize = 256;
const TASKS_AT_ONCE: usize = 512;
/// The dimensions that one task joins, so that a lone decode's splits are not joined by one thread.
const JOINED_DIMENSIONS: usize = 32;

pub struct LatentAttention {
    num_heads: usize,
    latent_dim: usize,
    rope_dim: usize,
    /// Neighbouring dimensions turn together, and not those half a head apart.
    interleaved: bool,
    scale: f32,
    /// Applied to the latent before it is cached.
    norm: Norm,
    entry: Entry,
    placement: Placement,
}

/// Each has a row for every token.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    /// For each head, its query in the space of the latent.
    queries: &'a [f32],
    rope_queries: &'a [f32],
    /// The latent and then the rope key.
    keys: &'a [f32],
    /// The cosines and then the sines.
    rotation: &'a [f32],
}

/// Some queries of one sequence. Those of the batch are numbered by row, and then by head.
struct Tile<'a> {
    table: &'a [u32],
    queries: Range<usize>,
    positions: [i32; MOST_QUERIES],
    /// Its last query sees the positions before this one.
    end: usize,
}

impl Kernel for LatentAttention {
    fn width(&self, operands: &[usize], pools: &[BlockPool]) -> Result<usize, String> {
        self.placement.check(pools, BLOCK_SIZE * self.entry.bytes())?;
        let latents = self.num_heads * self.latent_dim;
        expect_widths(operands, &[latents, self.num_heads * self.rope_dim, self.key_dim(), self.rope_dim])?;
        Ok(latents)
    }

    fn needs_all_rows(&self) -> bool {
        true
    }

    fn run(&mut self, Call { cpu, pools, batch, operands, only_for_logits, scratch, .. }: Call, out: &mut [f32]) {
        if out.is_empty() {
            return;
        }
        let inputs =
            Inputs { queries: operands[0], rope_queries: operands[1], keys: operands[2], rotation: operands[3] };
        let pool = &mut pools[self.placement.pool];
        self.write_cache(cpu, pool, batch, inputs);
        let cache = Cache {
            block_stride: pool.block_bytes(),
            bytes: &pool.elements()[self.placement.offset..],
            entry: self.entry,
            latent_dim: self.latent_dim,
            width: self.key_dim(),
        };
        for tiles in self.tiles(batch, cpu.isa.panel(), only_for_logits).chunks(TILES_AT_ONCE) {
            self.attend(cpu, cache, tiles, inputs, out, scratch);
        }
    }
}

impl LatentAttention {
    pub fn new(fields: &Fields) -> Result<Self, String> {
        let (latent_dim, rope_dim) = (fields.get("latent_dim")?, fields.get("rope")?);
        Ok(Self {
            num_heads: fields.get("num_heads")?,
            latent_dim,
            rope_dim,
            interleaved: fields.get("interleaved")?,
            scale: fields.get("scale")?,
            norm: fields.get("norm")?,
            entry: Entry {
                latent_dim,
                rope_dim,
                storages: [fields.get("latent_storage")?, fields.get("rope_storage")?],
            },
            placement: fields.get("placement")?,
        })
    }

    fn key_dim(&self) -> usize {
        self.latent_dim + self.rope_dim
    }

    /// The halves of the result are the first and the second of each pair, for queries and keys alike.
    #[inline(always)]
    fn rotate(&self, rotation: &[f32], row: usize, from: &[f32], mut put: impl FnMut(usize, f32)) {
        let half = self.rope_dim / 2;
        let (cosines, sines) = rotation[row * self.rope_dim..][..self.rope_dim].split_at(half);
        for (pair, (cosine, sine)) in cosines.iter().zip(sines).enumerate() {
            let (first, second) = if self.interleaved { (2 * pair, 2 * pair + 1) } else { (pair, half + pair) };
            put(self.latent_dim + pair, from[first] * cosine - from[second] * sine);
            put(self.latent_dim + half + pair, from[second] * cosine + from[first] * sine);
        }
    }

    fn write_cache(&self, cpu: &mut Cpu, pool: &mut BlockPool, batch: &Batch, inputs: Inputs) {
        const ROWS_PER_TASK: usize = 8;
        let Placement { group, offset, .. } = self.placement;
        batch.check_writes(group);
        let (isa, width, block_bytes, rows) =
            (cpu.isa, self.key_dim(), pool.block_bytes(), Vec::from_iter(batch.rows()));
        let (bytes, entry_bytes) = (Disjoint::new(pool.elements::<u8>()), self.entry.bytes());
        cpu.pool.run(rows.len().div_ceil(ROWS_PER_TASK), |task, scratch| {
            let key = scratch.floats(width);
            for (row, &(sequence, position)) in rows.iter().enumerate().skip(task * ROWS_PER_TASK).take(ROWS_PER_TASK) {
                let (latent, rope_key) = inputs.keys[row * width..][..width].split_at(self.latent_dim);
                key[..self.latent_dim].copy_from_slice(latent);
                dispatch!(isa, |simd| self.norm.apply(simd, &mut key[..self.latent_dim]));
                self.rotate(inputs.rotation, row, rope_key, |dimension, value| key[dimension] = value);
                if !key.iter().all(|value| value.is_finite()) {
                    // Even at weight zero, an infinity in the latent would spoil the earlier queries of its tile, and
                    // with them a prefix that others share. A rope key spoils only the queries that see it.
                    key[..self.latent_dim].fill(0.0);
                    key[self.latent_dim..].fill(f32::NAN);
                }
                let block = sequence.table(group)[position / BLOCK_SIZE] as usize;
                let start = block * block_bytes + offset + position % BLOCK_SIZE * entry_bytes;
                // SAFETY: `Batch::check_writes` has seen that no two rows have the same place in the cache.
                self.entry.write(key, unsafe { bytes.part(start..start + entry_bytes) });
            }
        });
    }

    /// With `only_for_logits`, it leaves out the tiles that hold no row which the batch wants.
    fn tiles<'a>(&self, batch: &'a Batch, lanes: usize, only_for_logits: bool) -> Vec<Tile<'a>> {
        let (heads, mut tiles, mut first_row) = (self.num_heads, Vec::new(), 0);
        for sequence in &batch.sequences {
            let end_row = first_row + sequence.positions.len();
            for start in (first_row * heads..end_row * heads).step_by(lanes) {
                let queries = start..(start + lanes).min(end_row * heads);
                if only_for_logits && !batch.needs_logits_in(start / heads..queries.end.div_ceil(heads)) {
                    continue;
                }
                let position = |query: usize| sequence.positions.start + query.min(queries.end - 1) / heads - first_row;
                let positions = std::array::from_fn(|lane| position(start + lane) as i32);
                let end = position(queries.end) + 1;
                tiles.push(Tile { table: sequence.table(self.placement.group), queries, positions, end });
            }
            first_row = end_row;
        }
        tiles
    }

    /// Writes a tile's queries, rotated and scaled, as `[dimension][lane]`.
    fn pack(&self, tile: &Tile, inputs: Inputs, packed: &mut [f32]) {
        let lanes = packed.len() / self.key_dim();
        if tile.queries.len() < lanes {
            packed.fill(0.0);
        }
        for (lane, query) in tile.queries.clone().enumerate() {
            let mut put = |dimension: usize, value: f32| packed[dimension * lanes + lane] = value * self.scale;
            for (dimension, &value) in inputs.queries[query * self.latent_dim..][..self.latent_dim].iter().enumerate() {
                put(dimension, value);
            }
            self.rotate(inputs.rotation, query / self.num_heads, &inputs.rope_queries[query * self.rope_dim..], put);
        }
    }

    fn attend(&self, cpu: &mut Cpu, cache: Cache, tiles: &[Tile], inputs: Inputs, out: &mut [f32], spare: &mut Buffer) {
        let (isa, lanes, parts) = (cpu.isa, cpu.isa.panel(), self.latent_dim.div_ceil(JOINED_DIMENSIONS));
        // By split, so that a thread's next task reads the same latents.
        let mut tasks: Vec<(usize, usize)> = (tiles.iter().enumerate())
            .flat_map(|(index, tile)| (0..tile.end).step_by(SPLIT).map(move |start| (start, index)))
            .collect();
        tasks.sort_unstable();

        let (packed_len, split_len) = (self.key_dim() * lanes, (SOFTMAX_ROWS + self.latent_dim) * lanes);
        let part_len = (SOFTMAX_ROWS + JOINED_DIMENSIONS) * lanes;
        let space = tiles.len() * (packed_len + parts * part_len) + tasks.len().min(TASKS_AT_ONCE) * split_len;
        let (packed, rest) = spare.floats(space).split_at_mut(tiles.len() * packed_len);
        let (joined, splits) = rest.split_at_mut(tiles.len() * parts * part_len);
        cpu.pool.for_each_chunk(packed, packed_len, |tile, packed, _| self.pack(&tiles[tile], inputs, packed));

        let out = Disjoint::new(out);
        for tasks in tasks.chunks(TASKS_AT_ONCE) {
            cpu.pool.for_each_chunk(&mut splits[..tasks.len() * split_len], split_len, |task, sums, scratch| {
                let (start, index) = tasks[task];
                let (tile, scratch) = (&tiles[index], scratch.floats(cache.scratch_len()));
                let split = Split {
                    table: tile.table,
                    positions: start..tile.end.min(start + SPLIT),
                    queries: &packed[index * packed_len..][..packed_len],
                    query_positions: &tile.positions,
                };
                if 2 * tile.queries.len() <= lanes {
                    dispatch!(isa, |simd| cache.attend::<_, 1>(simd, &split, sums, scratch));
                } else {
                    dispatch!(isa, |simd| cache.attend::<_, 2>(simd, &split, sums, scratch));
                }
            });

            let mut tasks_of = vec![Vec::new(); tiles.len()];
            for (task, &(start, tile)) in tasks.iter().enumerate() {
                tasks_of[tile].push((start, &splits[task * split_len..][..split_len]));
            }
            cpu.pool.for_each_chunk(joined, part_len, |part, joined, _| {
                let (tile, first) = (&tiles[part / parts], part % parts * JOINED_DIMENSIONS);
                let dimensions = first..self.latent_dim.min(first + JOINED_DIMENSIONS);
                let joined = &mut joined[..(SOFTMAX_ROWS + dimensions.len()) * lanes];
                for &(start, sums) in &tasks_of[part / parts] {
                    if start == 0 {
                        joined.fill(0.0);
                        joined[..lanes].fill(f32::MIN);
                    }
                    dispatch!(isa, |simd| split::join(simd, joined, sums, first));
                    if start + SPLIT < tile.end {
                        continue;
                    }
                    for (lane, query) in tile.queries.clone().enumerate() {
                        let start = query * self.latent_dim;
                        // SAFETY: a query is in one tile, and each of its dimensions in one part of that.
                        let out = unsafe { out.part(start + dimensions.start..start + dimensions.end) };
                        let sums = joined[SOFTMAX_ROWS * lanes + lane..].iter().step_by(lanes);
                        out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum / joined[lanes + lane]);
                    }
                }
            });
        }
    }
}
