//! NumPy arrays as slices, through the buffer protocol.
//!
//! The slices are used with the interpreter lock released. That is sound because the arrays belong to the thread
//! that is waiting for the call; holding the buffer keeps them from being freed or resized.

use std::slice;

use pyo3::{
    buffer::{Element, PyBuffer},
    exceptions::PyValueError,
    prelude::*,
};
use text_gen_kernels::ByteArray;

pub fn values<T: Element>(buffer: &PyBuffer<T>) -> PyResult<&[T]> {
    if buffer.item_count() == 0 {
        return Ok(&[]);
    }
    if !buffer.is_c_contiguous() {
        return Err(PyValueError::new_err("the array is not contiguous"));
    }
    // SAFETY: `PyBuffer` has checked type and alignment, and the items are contiguous. See the module's note.
    Ok(unsafe { slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.item_count()) })
}

/// The array must not also be passed as another argument of the same call.
pub fn values_mut<T: Element>(buffer: &mut PyBuffer<T>) -> PyResult<&mut [T]> {
    if values(buffer)?.is_empty() {
        return Ok(&mut []);
    }
    if buffer.readonly() {
        return Err(PyValueError::new_err("the array is read-only"));
    }
    // SAFETY: as in `values`; the array is writable, and the back end passes outputs that it made for the call.
    Ok(unsafe { slice::from_raw_parts_mut(buffer.buf_ptr().cast(), buffer.item_count()) })
}

/// The rows of a two-dimensional array, which may be a view of some columns of a wider one.
pub fn rows<T: Element>(buffer: &PyBuffer<T>) -> PyResult<Vec<&[T]>> {
    let (&[count, width], &[row_stride, stride]) = (buffer.shape(), buffer.strides()) else {
        return Err(PyValueError::new_err("the array does not have two dimensions"));
    };
    if count == 0 || width == 0 {
        return Ok(vec![&[]; count]);
    }
    let item = size_of::<T>() as isize;
    if (width > 1 && stride != item) || row_stride % item != 0 {
        return Err(PyValueError::new_err("the array's rows are not contiguous"));
    }
    let row = |index: usize| {
        // SAFETY: by its shape and strides the array has `width` aligned items here. See the module's note.
        unsafe { slice::from_raw_parts(buffer.buf_ptr().byte_offset(index as isize * row_stride).cast(), width) }
    };
    Ok((0..count).map(row).collect())
}

/// A three-dimensional array whose last dimension is contiguous. The others may have any strides.
pub fn bytes(buffer: &PyBuffer<u8>) -> PyResult<ByteArray<'_>> {
    let (&[rows, items, size], &[row_stride, item_stride, stride]) = (buffer.shape(), buffer.strides()) else {
        return Err(PyValueError::new_err("the array does not have three dimensions"));
    };
    let (shape, strides) = ([rows, items, size], [row_stride, item_stride]);
    if buffer.item_count() == 0 {
        return Ok(ByteArray { bytes: &[], start: 0, shape, strides: [0; 2] });
    }
    if size > 1 && stride != 1 {
        return Err(PyValueError::new_err("the array's last dimension is not contiguous"));
    }
    let reaches = [(rows - 1) as isize * row_stride, (items - 1) as isize * item_stride];
    let start: usize = reaches.iter().map(|&reach| reach.min(0).unsigned_abs()).sum();
    let len = reaches.iter().map(|reach| reach.unsigned_abs()).sum::<usize>() + size;
    // SAFETY: these are the array's lowest byte and its highest, and all of an array is in one allocation.
    let bytes = unsafe { slice::from_raw_parts(buffer.buf_ptr().cast::<u8>().sub(start), len) };
    Ok(ByteArray { bytes, start, shape, strides })
}
