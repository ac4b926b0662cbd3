//! Marks of which only some bits are known.

use model::net::Mark;

use super::Truth;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkBits {
    /// Zero in every unknown bit.
    pub(super) value: u32,
    pub(super) unknown: u32,
}

impl MarkBits {
    pub const UNKNOWN: Self = Self { value: 0, unknown: u32::MAX };
    pub const ZERO: Self = Self { value: 0, unknown: 0 };

    /// `None` unless every bit is known.
    pub fn exact(self) -> Option<Mark> {
        (self.unknown == 0).then_some(Mark(self.value))
    }

    pub(crate) fn has(self, Mark(bits): Mark) -> Truth {
        match ((self.value | self.unknown) & bits == bits, self.value & bits == bits) {
            (false, _) => Truth::No,
            (true, false) => Truth::Undecided,
            (true, true) => Truth::Yes,
        }
    }

    pub(crate) fn with(self, Mark(bits): Mark) -> Self {
        Self { value: self.value | bits, unknown: self.unknown & !bits }
    }
}

impl From<Mark> for MarkBits {
    fn from(mark: Mark) -> Self {
        Self { value: mark.0, unknown: 0 }
    }
}
