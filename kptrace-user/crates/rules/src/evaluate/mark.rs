//! Marks of which only some bits are known.

use model::net::Mark;

use super::Truth;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MarkBits {
    /// Zero in every unknown bit.
    value: u32,
    known: u32,
}

impl MarkBits {
    pub const UNKNOWN: Self = Self { value: 0, known: 0 };
    pub const ZERO: Self = Self { value: 0, known: u32::MAX };

    /// `None` unless every bit is known.
    pub fn exact(self) -> Option<Mark> {
        (self.known == u32::MAX).then_some(Mark(self.value))
    }

    pub(super) fn matches(self, pattern: Masked) -> Truth {
        if pattern.value & !pattern.mask != 0 || (self.value ^ pattern.value) & pattern.mask & self.known != 0 {
            Truth::No
        } else if pattern.mask & !self.known == 0 {
            Truth::Yes
        } else {
            Truth::Undecided
        }
    }

    /// `(self & !mask) ^ bits`, which is how the kernel makes every change to a mark.
    pub(super) fn changed(self, mask: u32, bits: Self) -> Self {
        let kept = self.only(!mask);
        let known = kept.known & bits.known;
        Self { value: (kept.value ^ bits.value) & known, known }
    }

    pub(super) fn with(self, change: Masked) -> Self {
        self.changed(change.mask, Mark(change.value).into())
    }

    /// `self & mask`.
    pub(super) fn only(self, mask: u32) -> Self {
        Self { value: self.value & mask, known: self.known | !mask }
    }
}

impl From<Mark> for MarkBits {
    fn from(mark: Mark) -> Self {
        Self { value: mark.0, known: u32::MAX }
    }
}

/// `VALUE[/MASK]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Masked {
    pub value: u32,
    pub mask: u32,
}

impl Masked {
    pub fn parse(text: &str) -> Option<Self> {
        Some(match text.split_once('/') {
            Some((value, mask)) => Self { value: number(value)?, mask: number(mask)? },
            None => Self { value: number(text)?, mask: u32::MAX },
        })
    }
}

/// In any base that C's `strtoul` reads.
pub(super) fn number(text: &str) -> Option<u32> {
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None => u32::from_str_radix(text, if text.starts_with('0') { 8 } else { 10 }),
    }
    .ok()
}
