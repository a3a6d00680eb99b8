//! An operation's definition as Python has it, so that a kernel needs no binding of its own.

use std::{collections::HashMap, sync::Arc};

use crate::{Dtype, Matrix, Norm, Placement};

pub enum Field {
    None,
    /// Also a whole number or a flag.
    Number(f64),
    Text(String),
    Floats(Vec<f32>),
    Matrix(Arc<Matrix>),
    List(Vec<Field>),
    Record(Fields),
}

/// The fields of a dataclass, by name.
pub struct Fields(pub HashMap<String, Field>);

impl Fields {
    pub fn get<'a, T: FromField<'a>>(&'a self, name: &str) -> Result<T, String> {
        self.0.get(name).and_then(T::from_field).ok_or_else(|| format!("`{name}` is missing or of another type"))
    }
}

pub trait FromField<'a>: Sized {
    fn from_field(field: &'a Field) -> Option<Self>;
}

macro_rules! from_field {
    ($($target:ty: $variant:pat => $value:expr;)*) => {$(
        impl<'a> FromField<'a> for $target {
            fn from_field(field: &'a Field) -> Option<Self> {
                let $variant = field else { return None };
                Some($value)
            }
        }
    )*};
}

from_field! {
    usize: &Field::Number(number) => (number >= 0.0 && number.fract() == 0.0).then_some(number as usize)?;
    f32: &Field::Number(number) => number as f32;
    bool: &Field::Number(number) => number != 0.0;
    &'a str: Field::Text(text) => text;
    &'a [f32]: Field::Floats(values) => values;
    Arc<Matrix>: Field::Matrix(matrix) => Arc::clone(matrix);
    &'a Fields: Field::Record(fields) => fields;
    Dtype: Field::Text(name) => match name.as_str() {
        "float32" => Dtype::F32,
        "float16" => Dtype::F16,
        "bfloat16" => Dtype::Bf16,
        _ => return None,
    };
    Norm: Field::Record(norm) => Norm {
        weight: norm.get::<&[f32]>("weight").ok()?.to_vec(),
        bias: norm.get::<Option<&[f32]>>("bias").ok()?.map(<[f32]>::to_vec),
        epsilon: norm.get("epsilon").ok()?,
        centered: norm.get("centered").ok()?,
    };
    Placement: Field::List(items) => {
        let [group, pool, offset, size] = <&[Field; 4]>::try_from(&items[..]).ok()?.each_ref().map(usize::from_field);
        Placement { group: group?, pool: pool?, offset: offset?, size: size? }
    };
}

impl<'a, T: FromField<'a>> FromField<'a> for Option<T> {
    fn from_field(field: &'a Field) -> Option<Self> {
        if let Field::None = field { Some(None) } else { T::from_field(field).map(Some) }
    }
}

impl<'a, T: FromField<'a>> FromField<'a> for Vec<T> {
    fn from_field(field: &'a Field) -> Option<Self> {
        let Field::List(items) = field else { return None };
        items.iter().map(T::from_field).collect()
    }
}
