//! Bfloat16 products against plain sums, with all the instructions at hand and with the model of AMX.

use half::bf16;

use super::{Bf16Dots, Bf16Panels};
use crate::{
    Activation, Cpu, Epilogue, Isa, Matrix,
    matmul::{Input, Product, multiply_all},
};

const PLAIN: Epilogue = Epilogue { bias: None, activation: Activation::Identity, gated: false };

/// Bell-shaped, as trained weights are.
fn numbers(count: usize, seed: u32) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(seed);
    (0..count).map(|_| (0..4).map(|_| random.next_u32() as i32 as f32 / i32::MAX as f32).sum::<f32>() / 4.0).collect()
}

/// With an outlier at every `period`, which has no code if there are few.
fn weights(count: usize, period: usize) -> Vec<bf16> {
    let scale = |index: usize| if index % period == period - 1 { 0.5f32.powi(20 + (index % 37) as i32) } else { 1.0 };
    numbers(count, 1).into_iter().enumerate().map(|(index, value)| bf16::from_f32(value * scale(index))).collect()
}

fn arithmetics() -> impl Iterator<Item = (Isa, Option<Bf16Dots>)> {
    let of = |isa| Bf16Dots::available(isa).into_iter().map(Some).chain([None]).map(move |dots| (isa, dots));
    Isa::available().into_iter().flat_map(of)
}

fn pack((isa, dots): (Isa, Option<Bf16Dots>), threads: usize, weights: &[bf16], inputs: usize) -> (Cpu, Matrix) {
    let mut cpu = Cpu::new(isa, threads).unwrap().with_rounding(dots);
    let matrix = Matrix::pack(&mut cpu, &weights.chunks(inputs).collect::<Vec<_>>(), inputs, None, PLAIN).unwrap();
    (cpu, matrix)
}

fn multiply(cpu: &mut Cpu, matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    let rows = x.len() / matrix.inputs();
    let mut out = vec![0.0; rows * matrix.outputs()];
    matrix.multiply(cpu, Input::plain(rows, x), None, &mut out);
    out
}

#[test]
fn products_are_the_sums_of_the_inputs_as_rounded_at_every_tile_height() {
    let (inputs, outputs) = (165, 70);
    let x = numbers(75 * inputs, 2);
    for (arithmetic, period) in arithmetics().flat_map(|arithmetic| [(arithmetic, 997), (arithmetic, 3)]) {
        let weights = weights(outputs * inputs, period);
        let round = |x: f32| if arithmetic.1.is_some() { bf16::from_f32(x).to_f64() } else { x.into() };
        let dot = |x: &[f32], row: &[bf16]| x.iter().zip(row).map(|(&x, w)| round(x) * w.to_f64()).sum::<f64>();
        let expected: Vec<_> = x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(|row| dot(x, row))).collect();
        let (mut cpu, matrix) = pack(arithmetic, 1, &weights, inputs);
        for rows in (1..=18).chain([32, 33, 75]) {
            let actual = multiply(&mut cpu, &matrix, &x[..rows * inputs]);
            let is_close = actual.iter().zip(&expected).all(|(&a, b)| (f64::from(a) - b).abs() < 1e-5);
            assert!(is_close, "{arithmetic:?}, {rows} rows");
        }
    }
}

#[test]
fn a_row_of_a_deep_product_is_the_same_in_any_batch_and_on_any_threads() {
    let (rows, inputs) = (101, 3301);
    let (weights, x) = (weights(64 * inputs, 997), numbers(rows * inputs, 2));
    for arithmetic in arithmetics() {
        let in_batches = |threads, batch_rows: usize| {
            let (mut cpu, matrix) = pack(arithmetic, threads, &weights, inputs);
            x.chunks(batch_rows * inputs).flat_map(|x| multiply(&mut cpu, &matrix, x)).collect::<Vec<_>>()
        };
        let one_by_one = in_batches(1, 1);
        assert!(one_by_one.iter().any(|&value| value > 1.0));
        assert!(in_batches(1, rows) == one_by_one && in_batches(9, 29) == one_by_one, "{arithmetic:?}");
    }
}

#[test]
fn a_precise_row_is_all_but_exact_and_the_same_in_any_batch() {
    let (rows, inputs, outputs, precise) = (101, 3301, 40, [0, 13, 14, 100]);
    let (weights, x) = (weights(outputs * inputs, 997), numbers(rows * inputs, 2));
    for (isa, dots) in arithmetics().filter(|(_, dots)| dots.is_some()) {
        let (mut cpu, matrix) = pack((isa, None), 1, &weights, inputs);
        let exact = multiply(&mut cpu, &matrix, &x);
        let (mut cpu, matrix) = pack((isa, dots), 3, &weights, inputs);
        let (rounded, mut out) = (multiply(&mut cpu, &matrix, &x), vec![0.0; rows * outputs]);
        matrix.multiply(&mut cpu, Input::plain(rows, &x).with_precise_rows(&precise), None, &mut out);
        for (row, out) in out.chunks(outputs).enumerate() {
            let mut expected = rounded[row * outputs..][..outputs].to_vec();
            if precise.contains(&row) {
                let error =
                    |out: &[f32]| out.iter().zip(&exact[row * outputs..]).map(|(a, b)| (a - b).abs()).sum::<f32>();
                assert!(error(out) < error(&expected) / 50.0, "{dots:?}, row {row}");
                let alone = Input::plain(1, &x[row * inputs..][..inputs]).with_precise_rows(&[0]);
                matrix.multiply(&mut cpu, alone, None, &mut expected);
            }
            assert_eq!(out, expected, "{dots:?}, row {row}");
        }
    }
}

#[test]
fn split_inputs_are_all_but_exact_and_the_same_in_any_batch_and_on_any_threads() {
    for (rows, inputs, outputs) in [(101, 3301, 70), (29, 165, 300)] {
        let (weights, x) = (weights(outputs * inputs, 997), numbers(rows * inputs, 2));
        for (isa, dots) in arithmetics().filter(|(_, dots)| dots.is_some()) {
            let product = |dots, threads, splits, x: &[f32]| {
                let (cpu, matrix) = pack((isa, dots), threads, &weights, inputs);
                multiply(&mut cpu.with_split_inputs(splits), &matrix, x)
            };
            let (exact, split) = (product(None, 1, false, &x), product(dots, 1, true, &x));
            let error = |out: &[f32]| out.iter().zip(&exact).map(|(a, b)| (a - b).abs()).sum::<f32>();
            assert!(error(&split) < error(&product(dots, 1, false, &x)) / 100.0, "{dots:?}");
            for (threads, count) in [(3, rows), (8, 7), (2, 1)] {
                let first = rows - count;
                assert_eq!(product(dots, threads, true, &x[first * inputs..]), split[first * outputs..], "{dots:?}");
            }
        }
    }
}

#[test]
fn every_bit_pattern_is_read_back_whether_or_not_the_matrix_compresses() {
    let all = (0..=u16::MAX).map(bf16::from_bits);
    let mut sparse = weights(1 << 18, usize::MAX);
    sparse.iter_mut().step_by(1009).zip(all.clone().step_by(255)).for_each(|(weight, outlier)| *weight = outlier);
    for (arithmetic, weights) in arithmetics().flat_map(|own| [(own, sparse.clone()), (own, all.clone().collect())]) {
        let (_, matrix) = pack(arithmetic, 2, &weights, 512);
        for (row, weights) in weights.chunks(512).enumerate() {
            let mut out = [0.0; 512];
            matrix.read_row(row, &mut out);
            assert!(out.iter().zip(weights).all(|(a, b)| a.to_bits() == b.to_f32().to_bits()), "{arithmetic:?}");
        }
    }
}

#[test]
fn a_trained_matrix_takes_about_12_bits_a_weight_and_any_other_about_16() {
    let (inputs, outputs) = (1024, 1024);
    for (isa, dots) in arithmetics().filter_map(|(isa, dots)| Some((isa, dots?))) {
        let bits = |period| {
            let weights = weights(outputs * inputs, period);
            let panels: Vec<Vec<_>> =
                weights.chunks(isa.panel() * inputs).map(|own| own.chunks(inputs).collect()).collect();
            let Bf16Panels { streams, masks, raw, .. } =
                Bf16Panels::pack(&mut Cpu::new(isa, 2).unwrap(), dots, &panels, inputs).unwrap();
            [streams, masks, raw].iter().map(|part| 8 * part.get::<u8>().len()).sum::<usize>() as f32
                / weights.len() as f32
        };
        let most = if isa.name().starts_with("avx") { 12.5 } else { 16.1 };
        assert!(bits(9973) < most && bits(7) < 16.1, "{isa:?}: {} and {}", bits(9973), bits(7));
    }
}

#[test]
fn an_exact_matrix_rounds_nothing_and_a_nan_stays_in_its_row() {
    let (weights, mut x) = (weights(40 * 70, 997), numbers(3 * 70, 2));
    x[75] = f32::NAN;
    for (isa, dots) in arithmetics() {
        let (mut cpu, matrix) = pack((isa, dots), 1, &weights, 70);
        let out = multiply(&mut cpu, &matrix, &x);
        assert!(out.iter().enumerate().all(|(index, value)| value.is_nan() == (index / 40 == 1)), "{dots:?}");
        let exact = Matrix::pack_exact(&mut cpu, &weights.chunks(70).collect::<Vec<_>>(), 70, PLAIN).unwrap();
        let (mut plain_cpu, plain) = pack((isa, None), 1, &weights, 70);
        assert_eq!(multiply(&mut cpu, &exact, &x[..70]), multiply(&mut plain_cpu, &plain, &x[..70]));
    }
}

#[test]
fn products_in_one_loop_equal_the_same_products_apart() {
    let (inputs, outputs) = (700, 40);
    let (weights, x) = (weights(3 * outputs * inputs, 997), numbers(50 * inputs, 2));
    let chosen: [Vec<u32>; 3] = [(0..50).rev().collect(), Vec::new(), vec![7, 7, 3]];
    for (isa, dots) in arithmetics() {
        let mut cpu = Cpu::new(isa, 12).unwrap().with_rounding(dots);
        let rows: Vec<_> = weights.chunks(inputs).collect();
        let matrices: Vec<_> =
            rows.chunks(outputs).map(|rows| Matrix::pack(&mut cpu, rows, inputs, None, PLAIN).unwrap()).collect();
        let mut outs = chosen.each_ref().map(|rows| vec![0.0; rows.len() * outputs]);
        let all = matrices.iter().zip(&chosen).zip(&mut outs);
        multiply_all(
            &mut cpu,
            all.map(|((matrix, rows), out)| Product { matrix, x: Input::gathered(&x, rows), residual: None, out }),
        );
        for ((matrix, rows), out) in matrices.iter().zip(&chosen).zip(outs) {
            let apart = |&row: &u32| multiply(&mut cpu, matrix, &x[row as usize * inputs..][..inputs]);
            assert_eq!(out, rows.iter().flat_map(apart).collect::<Vec<_>>(), "{isa:?}, {dots:?}");
        }
    }
}
