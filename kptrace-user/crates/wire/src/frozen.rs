//! Declares a format's types beside those of the model, with the conversions between the two.

use std::{
    collections::{BTreeMap, BTreeSet},
    marker::PhantomData,
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol_str::SmolStr;

/// A type of a released format.
pub trait Frozen {
    type Model;

    fn from_model(model: &Self::Model) -> Self;

    fn into_model(self) -> Self::Model;
}

/// `struct Name = model::Type { field: FrozenType, }`, or the same for an enum or a newtype.
///
/// The names are the model's; `#[serde(rename)]` keeps a released spelling when the model's changes.
/// Fields after a `;` are the model's alone, with the value that they get on reading. A new field or
/// variant in the model does not compile until it is listed here.
macro_rules! frozen {
    ($(#[$meta:meta])* struct $name:ident = $model:ty {
        $($(#[$field_meta:meta])* $field:ident: $type:ty,)* $(; $($own:ident: $value:expr,)+)?
    } $($rest:tt)*) => {
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        $(#[$meta])*
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)*
        }

        impl $crate::Frozen for $name {
            type Model = $model;

            fn from_model(model: &$model) -> Self {
                Self { $($field: $crate::Frozen::from_model(&model.$field),)* }
            }

            fn into_model(self) -> $model {
                Self::Model { $($field: $crate::Frozen::into_model(self.$field),)* $($($own: $value,)+)? }
            }
        }

        frozen! { $($rest)* }
    };

    ($(#[$meta:meta])* newtype $name:ident($type:ty) = $model:path; $($rest:tt)*) => {
        #[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
        $(#[$meta])*
        pub struct $name(pub $type);

        impl $crate::Frozen for $name {
            type Model = $model;

            fn from_model(model: &$model) -> Self {
                Self(model.0)
            }

            fn into_model(self) -> $model {
                $model(self.0)
            }
        }

        frozen! { $($rest)* }
    };

    ($(#[$meta:meta])* enum $name:ident = $model:ty {
        $($(#[$variant_meta:meta])* $variant:ident $(($inner:ty))? $({ $($(#[$field_meta:meta])* $field:ident: $type:ty),* $(,)? })?,)*
    } $($rest:tt)*) => {
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "kebab-case")]
        $(#[$meta])*
        pub enum $name {
            $($(#[$variant_meta])* $variant $(($inner))? $({ $($(#[$field_meta])* $field: $type),* })?,)*
        }

        impl $crate::Frozen for $name {
            type Model = $model;

            fn from_model(model: &$model) -> Self {
                match model {
                    $(Self::Model::$variant $((frozen!(@bind inner $inner)))? $({ $($field),* })? => Self::$variant
                        $((<$inner as $crate::Frozen>::from_model(inner)))?
                        $({ $($field: $crate::Frozen::from_model($field)),* })?,)*
                }
            }

            fn into_model(self) -> $model {
                match self {
                    $(Self::$variant $((frozen!(@bind inner $inner)))? $({ $($field),* })? => Self::Model::$variant
                        $((<$inner as $crate::Frozen>::into_model(inner)))?
                        $({ $($field: $crate::Frozen::into_model($field)),* })?,)*
                }
            }
        }

        frozen! { $($rest)* }
    };

    // A pattern that is written only for a variant that has a type.
    (@bind $name:ident $type:ty) => { $name };
    () => {};
}

/// With `#[serde(with = "As::<F>")]`, a field of the model's type is written and read as `F`.
pub struct As<F>(PhantomData<F>);

impl<F: Frozen> As<F> {
    pub fn serialize<S: Serializer>(model: &F::Model, serializer: S) -> Result<S::Ok, S::Error>
    where
        F: Serialize,
    {
        F::from_model(model).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<F::Model, D::Error>
    where
        F: Deserialize<'de>,
    {
        F::deserialize(deserializer).map(F::into_model)
    }
}

/// Types from outside kptrace are their own model.
macro_rules! unchanged {
    ($($type:ty),*) => {$(
        impl Frozen for $type {
            type Model = Self;

            fn from_model(model: &Self) -> Self {
                Clone::clone(model)
            }

            fn into_model(self) -> Self {
                self
            }
        }
    )*};
}

unchanged!((), bool, u8, u16, u32, u64, usize, i32, i64, String, SmolStr, IpAddr, IpNet, Timestamp);
unchanged!(Duration, RangeInclusive<u16>, BTreeMap<String, String>);

impl<F: Frozen> Frozen for Option<F> {
    type Model = Option<F::Model>;

    fn from_model(model: &Self::Model) -> Self {
        model.as_ref().map(F::from_model)
    }

    fn into_model(self) -> Self::Model {
        self.map(F::into_model)
    }
}

impl<F: Frozen> Frozen for Vec<F> {
    type Model = Vec<F::Model>;

    fn from_model(model: &Self::Model) -> Self {
        model.iter().map(F::from_model).collect()
    }

    fn into_model(self) -> Self::Model {
        self.into_iter().map(F::into_model).collect()
    }
}

impl<F: Frozen> Frozen for Box<F> {
    type Model = Box<F::Model>;

    fn from_model(model: &Self::Model) -> Self {
        Box::new(F::from_model(model))
    }

    fn into_model(self) -> Self::Model {
        Box::new(F::into_model(*self))
    }
}

impl<A: Frozen, B: Frozen> Frozen for (A, B) {
    type Model = (A::Model, B::Model);

    fn from_model((first, second): &Self::Model) -> Self {
        (A::from_model(first), B::from_model(second))
    }

    fn into_model(self) -> Self::Model {
        (self.0.into_model(), self.1.into_model())
    }
}

/// A value that the model keeps in an `Arc`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Shared<F>(F);

impl<F: Frozen> Frozen for Shared<F> {
    type Model = Arc<F::Model>;

    fn from_model(model: &Self::Model) -> Self {
        Self(F::from_model(model))
    }

    fn into_model(self) -> Self::Model {
        Arc::new(self.0.into_model())
    }
}

/// A list that the model keeps as a set.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Set<F>(Vec<F>);

impl<F> Default for Set<F> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<F: Frozen<Model: Ord>> Frozen for Set<F> {
    type Model = BTreeSet<F::Model>;

    fn from_model(model: &Self::Model) -> Self {
        Self(model.iter().map(F::from_model).collect())
    }

    fn into_model(self) -> Self::Model {
        self.0.into_iter().map(F::into_model).collect()
    }
}
