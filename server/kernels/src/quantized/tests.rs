//! Quantized products against plain sums, on every set of integer instructions at hand.

use half::bf16;

use super::*;
use crate::{Activation, Cpu, Epilogue, Isa, Matrix, matmul::Input};

const PLAIN: Epilogue = Epilogue { bias: None, activation: Activation::Identity, gated: false };

/// Between -1 and 1, and mostly small.
fn numbers(count: usize, seed: u32) -> Vec<f32> {
    let mut random = rand_mt::Mt::new(seed);
    (0..count).map(|_| (random.next_u32() as i32 as f32 / i32::MAX as f32).powi(3)).collect()
}

fn processors(exact: bool) -> Vec<Cpu> {
    let sets = |isa| IntegerDots::available(isa).into_iter().map(move |integers| (isa, integers));
    let cpu = |(isa, integer_dots)| Cpu { integer_dots, exact, ..Cpu::new(isa, 3).unwrap() };
    Isa::available().into_iter().flat_map(sets).map(cpu).collect()
}

fn round(cpu: &mut Cpu, weights: &[f32], inputs: usize, bits: Bits) -> Matrix {
    Matrix::pack(cpu, &weights.chunks(inputs).collect::<Vec<_>>(), inputs, Some(bits), PLAIN).unwrap()
}

fn product(cpu: &mut Cpu, matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    let rows = x.len() / matrix.inputs();
    let mut out = vec![0.0; rows * matrix.outputs()];
    matrix.multiply(cpu, Input::plain(rows, x), None, &mut out);
    out
}

fn widened(matrix: &Matrix) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.outputs() * matrix.inputs()];
    weights.chunks_mut(matrix.inputs()).enumerate().for_each(|(row, out)| matrix.read_row(row, out));
    weights
}

fn plain_product(weights: &[f32], inputs: usize, x: &[f32]) -> Vec<f32> {
    let dot =
        |x: &[f32], weights: &[f32]| x.iter().zip(weights).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>();
    x.chunks(inputs).flat_map(|x| weights.chunks(inputs).map(move |weights| dot(x, weights) as f32)).collect()
}

fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let errors: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (errors / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}

#[test]
fn a_product_is_near_the_plain_one_and_has_the_same_bits_in_any_batch_and_on_any_instructions() {
    for (exact, tolerance) in [(true, 5e-5), (false, 0.01)] {
        let mut cpus = processors(exact);
        for (rows, inputs, outputs) in
            [(23, 290, 37), (35, 70, 37), (9, 1, 1), (141, 192, 65), (39, 256, 5), (53, 9088, 3)]
        {
            let (weights, x) = (numbers(outputs * inputs, 1), numbers(rows * inputs, 2));
            for bits in [Bits::Four, Bits::Eight] {
                let matrix = round(&mut cpus[0], &weights, inputs, bits);
                let expected = product(&mut cpus[0], &matrix, &x);
                let error = relative_error(&expected, &plain_product(&widened(&matrix), inputs, &x));
                assert!(error < tolerance, "{error} with {bits:?} and {inputs} inputs");
                for cpu in &mut cpus {
                    let matrix = round(cpu, &weights, inputs, bits);
                    for batch in [1, 7, 12, rows] {
                        let actual: Vec<f32> =
                            x.chunks(batch * inputs).flat_map(|x| product(cpu, &matrix, x)).collect();
                        assert!(actual == expected, "{:?}, {bits:?}, {batch} rows of {inputs}", cpu.integer_dots);
                    }
                }
            }
        }
    }
}

#[test]
fn the_largest_bytes_saturate_no_sum() {
    let largest = Coding { bits: Bits::Four, table: [63; 16], zero: 32 };
    for cpu in &processors(false) {
        for (coding, code) in [(largest, 0), (Coding::uniform(Bits::Eight), 0), (Coding::uniform(Bits::Eight), 255)] {
            let width = cpu.isa.panel();
            let blocks = Blocks::new(coding, SEGMENT, SEGMENT, width, 1);
            let mut words = vec![0u16; blocks.bytes() / 2];
            let bytes = bytemuck::cast_slice_mut(&mut words);
            // SAFETY: there is no other thread.
            unsafe { blocks.write(&crate::memory::Disjoint::new(bytes), [0; 3], bf16::ONE, &[code; SEGMENT]) };
            for value in [127.0, -127.0] {
                let (mut x, mut totals) = ([bytemuck::Zeroable::zeroed()], vec![0.0; width]);
                put_row(&mut [[value; SEGMENT]], coding.zero, &mut x);
                let panel = Panel { bytes, blocks: &blocks, index: 0, groups: 0..1 };
                multiply_panel(cpu.integer_dots, &x, 1, &panel, &mut totals);
                assert_eq!(totals[0], 128.0 * value * coding.level(code) as f32, "{:?}", cpu.integer_dots);
            }
        }
    }
}

#[test]
fn the_largest_values_do_not_overflow_and_a_nan_stays_in_its_row() {
    let x = [[1e30; 64], [0.0; 64], [f32::NAN; 64], [-1.0; 64]].concat();
    for cpu in processors(true).iter_mut().chain(&mut processors(false)) {
        for bits in [Bits::Four, Bits::Eight] {
            let matrix = round(cpu, &[[1.0; 64], [0.0; 64]].concat(), 64, bits);
            let out = product(cpu, &matrix, &x);
            assert!((out[0] / 64e30 - 1.0).abs() < 0.005 && (out[6] / -64.0 - 1.0).abs() < 0.005, "{out:?}");
            assert_eq!([out[1], out[2], out[3], out[7]], [0.0; 4]);
            assert!(out[4].is_nan() && out[5].is_nan());
        }
    }
}

/// At their best scale, evenly spaced levels leave 0.0095 of the square of normally distributed weights.
#[test]
fn four_bits_leave_less_error_than_evenly_spaced_levels_can() {
    let weights = numbers(250 * SEGMENT, 3);
    let rounded = widened(&round(&mut processors(true)[0], &weights, SEGMENT, Bits::Four));
    let error = relative_error(&rounded, &weights).powi(2);
    assert!(error < 0.008, "{error}");
}
