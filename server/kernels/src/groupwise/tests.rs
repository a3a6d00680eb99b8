//! Products against the weights that are read back, on every set of instructions at hand.

use super::*;
use crate::{Activation, Cpu, Element, Epilogue, IntegerDots, Isa, Matrix, element::with_element, matmul::Input};

const PLAIN: Epilogue = Epilogue { bias: None, activation: Activation::Identity, gated: false };
const Q4_0: Groupwise = Groupwise {
    bits: 4,
    block: 32,
    scale_dtype: Dtype::F16,
    levels: Levels::Uniform { zero: 8 },
    zero_points: false,
    offsets: false,
    group: None,
    multiplier_bits: 8,
    row_scales: false,
    wide_inputs: false,
};

fn forms() -> Vec<Groupwise> {
    let table = |step: f32| Levels::Table(std::array::from_fn(|code| (code as f32 - 7.0) * step));
    let mut forms = vec![
        Groupwise { bits: 2, block: 256, offsets: true, group: Some(16), multiplier_bits: 4, ..Q4_0 },
        Groupwise { bits: 3, block: 16, zero_points: true, scale_dtype: Dtype::Bf16, row_scales: true, ..Q4_0 },
        Groupwise { block: 256, offsets: true, group: Some(32), ..Q4_0 },
        Groupwise { wide_inputs: true, block: 16, ..Q4_0 },
        Groupwise::fp8(128),
    ];
    forms.extend([4, 5, 6, 8].map(|bits| Groupwise { bits, ..Q4_0 }));
    forms.extend([2.0, 17.0, 0.3].map(|step| Groupwise { levels: table(step), ..Q4_0 }));
    forms
}

fn processors() -> Vec<Cpu> {
    let sets = |isa| IntegerDots::available(isa).into_iter().map(move |integers| (isa, integers));
    let cpus =
        |(isa, integer_dots)| [true, false].map(|exact| Cpu { integer_dots, exact, ..Cpu::new(isa, 2).unwrap() });
    Isa::available().into_iter().flat_map(sets).flat_map(cpus).collect()
}

/// `code` gives the codes, by their index in the matrix.
fn pack(cpu: &mut Cpu, form: Groupwise, [outputs, inputs]: [usize; 2], code: impl Fn(usize) -> u8) -> Matrix {
    fn array(bytes: &[u8], [rows, items, size]: [usize; 3]) -> ByteArray<'_> {
        ByteArray { bytes, start: 0, shape: [rows, items, size], strides: [(items * size) as isize, size as isize] }
    }
    let count = outputs * inputs;
    let largest = if matches!(form.levels, Levels::Fp8) { 254 } else { u8::MAX >> (8 - form.bits) };
    let codes: Vec<u8> = (0..count).map(|index| code(index) & largest).collect();
    let small: Vec<u8> = (0..count).map(|index| (index * 7 % 15 + 1) as u8).collect();
    let floats: Vec<f32> = (0..count).map(|index| (index as f32 + 1.0).sin()).collect();
    let scales: Vec<u8> = with_element!(form.scale_dtype, |E| {
        let mut narrow = vec![<E as bytemuck::Zeroable>::zeroed(); count];
        E::narrow(&floats, &mut narrow);
        bytemuck::cast_slice(&narrow).to_vec()
    });
    let (blocks, size) = (inputs.div_ceil(form.block), form.scale_dtype.bytes());
    let multipliers = |skipped| form.group.map(|group| array(&small[skipped..], [outputs, inputs.div_ceil(group), 1]));
    let rows = GroupwiseRows {
        planes: vec![BitPlane { data: array(&codes, [outputs, 1, inputs]), width: 8, run: 1, flip: 0 }],
        scales: array(&scales, [outputs, blocks, size]),
        zero_points: form.zero_points.then(|| array(&small, [outputs, blocks, 1])),
        offsets: form.offsets.then(|| array(&scales[size..], [outputs, blocks, size])),
        multipliers: multipliers(0),
        offset_multipliers: multipliers(1).filter(|_| form.offsets),
        row_scales: form.row_scales.then(|| array(bytemuck::cast_slice(&floats), [outputs, 1, 4])),
    };
    Matrix::pack_groupwise(cpu, form, &[rows], inputs, None, PLAIN).unwrap()
}

fn product(cpu: &mut Cpu, matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    let rows = x.len() / matrix.inputs();
    let mut out = vec![0.0; rows * matrix.outputs()];
    matrix.multiply(cpu, Input::plain(rows, x), None, &mut out);
    out
}

/// `x` has integers with 127 or -127 in each chunk, which no arithmetic rounds.
fn assert_exact(cpu: &mut Cpu, form: Groupwise, matrix: &Matrix, x: &[f32]) -> Vec<f32> {
    let (actual, mut weights) = (product(cpu, matrix, x), vec![0.0; matrix.inputs()]);
    for output in 0..matrix.outputs() {
        matrix.read_row(output, &mut weights);
        for (x, actual) in x.chunks(matrix.inputs()).zip(actual.chunks(matrix.outputs())) {
            let terms = || x.iter().zip(&weights).map(|(&x, &weight)| f64::from(x) * f64::from(weight));
            let error = (terms().sum::<f64>() - f64::from(actual[output])).abs();
            assert!(error <= 1e-5 * terms().map(f64::abs).sum::<f64>(), "{error}, {form:?}, {:?}", cpu.integer_dots);
        }
    }
    actual
}

#[test]
fn a_product_is_that_of_the_weights_and_has_the_same_bits_in_any_batch() {
    let mixed = |index: usize| ((index as u32).wrapping_mul(0x9e37_79b9).wrapping_pow(2) >> 20) as u8;
    for cpu in &mut processors() {
        for (form, [rows, outputs, inputs]) in
            forms().into_iter().flat_map(|one| [(one, [31, 37, 300]), (one, [17, 3, 4200])])
        {
            let value = |index: usize| {
                if (index % inputs).is_multiple_of(CHUNK) { 127 } else { (mixed(index + 9) as i8).max(-127) }
            };
            let x: Vec<f32> = (0..rows * inputs).map(|index| value(index).into()).collect();
            let matrix = pack(cpu, form, [outputs, inputs], mixed);
            let together = assert_exact(cpu, form, &matrix, &x);
            for batch in [1, 7] {
                let apart: Vec<f32> = x.chunks(batch * inputs).flat_map(|x| product(cpu, &matrix, x)).collect();
                assert!(apart == together, "{form:?}, {:?}, {batch} rows", cpu.integer_dots);
            }
        }
    }
}

#[test]
fn the_largest_codes_saturate_no_sum_and_a_nan_stays_in_its_row() {
    for cpu in &mut processors() {
        for (form, code) in forms().into_iter().flat_map(|form| [(form, 0), (form, 255)]) {
            let matrix = pack(cpu, form, [2, 64], |_| code);
            assert_exact(cpu, form, &matrix, &[[127.0; 64], [-127.0; 64], [0.0; 64]].concat());
            let out = product(cpu, &matrix, &[[f32::NAN; 64], [1e30; 64]].concat());
            assert!(out[0].is_nan() && out[1].is_nan() && out[2].is_finite() && out[3].is_finite(), "{form:?}");
        }
    }
}
