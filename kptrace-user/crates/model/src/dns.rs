//! DNS's fixed header, which is all that kptrace reads of any payload.

use std::fmt;

pub const PORT: u16 = 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub id: u16,
    /// `None` in a query.
    pub response: Option<ResponseCode>,
}

impl Header {
    pub fn parse(payload: &[u8]) -> Option<Self> {
        const IS_RESPONSE: u8 = 0x80;
        let &[high, low, flags, code, ..] = payload.first_chunk::<12>()?;
        let response = (flags & IS_RESPONSE != 0).then_some(ResponseCode(code & 0xf));
        Some(Self { id: u16::from_be_bytes([high, low]), response })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ResponseCode(pub u8);

impl ResponseCode {
    pub const NOERROR: Self = Self(0);
    pub const SERVFAIL: Self = Self(2);
    pub const NXDOMAIN: Self = Self(3);
    pub const REFUSED: Self = Self(5);

    /// A resolver tries each of its search domains, so NXDOMAIN is an everyday answer.
    pub fn is_error(self) -> bool {
        !matches!(self, Self::NOERROR | Self::NXDOMAIN)
    }

    /// What an error says, and where to look.
    pub fn advice(self) -> &'static str {
        match self {
            Self::SERVFAIL => {
                "It could not resolve the name. Read its log, and check that it reaches its upstream servers."
            }
            Self::REFUSED => "It does not serve this client or this zone. Check its configuration.",
            _ => "Read its log.",
        }
    }
}

impl fmt::Display for ResponseCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"].get(usize::from(self.0)) {
            Some(name) => f.write_str(name),
            None => write!(f, "RCODE{}", self.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn only_a_whole_header_is_read_and_nothing_after_it(payload in prop::collection::vec(any::<u8>(), 0..40)) {
            prop_assert_eq!(Header::parse(&payload), payload.get(..12).map(|header| Header::parse(header).unwrap()));
        }
    }

    #[test]
    fn only_a_response_has_a_code() {
        let parse = |flags| Header::parse(&[0x12, 0x34, flags, 0x82, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        assert_eq!(parse(0x01), Header { id: 0x1234, response: None });
        assert_eq!(parse(0x81), Header { id: 0x1234, response: Some(ResponseCode::SERVFAIL) });
    }
}
