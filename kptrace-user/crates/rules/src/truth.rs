//! Logic with a third value, for what is not known.

use std::ops::Not;

/// In this order, "and" is the least of two values and "or" the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Truth {
    No,
    Undecided,
    Yes,
}

impl Truth {
    pub fn all(values: impl IntoIterator<Item = Self>) -> Self {
        values.into_iter().min().unwrap_or(Self::Yes)
    }

    pub fn any(values: impl IntoIterator<Item = Self>) -> Self {
        values.into_iter().max().unwrap_or(Self::No)
    }

    pub fn negated_if(self, is_negated: bool) -> Self {
        if is_negated { !self } else { self }
    }
}

impl Not for Truth {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Undecided => Self::Undecided,
            Self::Yes => Self::No,
        }
    }
}

impl From<bool> for Truth {
    fn from(value: bool) -> Self {
        if value { Self::Yes } else { Self::No }
    }
}

impl<T: Into<Self>> From<Option<T>> for Truth {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Undecided, Into::into)
    }
}
