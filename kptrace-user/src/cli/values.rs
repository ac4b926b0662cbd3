//! Parsers for the values of flags.

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ipnet::IpNet;
use model::{net::Protocol, report::CauseCode};
use strum::IntoEnumIterator;

pub fn protocol() -> impl TypedValueParser<Value = Protocol> {
    PossibleValuesParser::new(["tcp", "udp"]).try_map(|name| name.parse())
}

pub fn port(text: &str) -> Result<u16, String> {
    text.trim().parse().ok().filter(|port| *port != 0).ok_or_else(|| "expected a port from 1 to 65535".into())
}

pub fn ports(text: &str) -> Result<RangeInclusive<u16>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let range = port(first)
        .and_then(|first| Ok(first..=port(last)?))
        .map_err(|why| why + ", or a range such as 30000-32767")?;
    if range.is_empty() { Err("the range ends before it starts".into()) } else { Ok(range) }
}

pub fn network(text: &str) -> Result<IpNet, String> {
    let parsed = text.parse::<IpNet>().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    parsed.map(|network| network.trunc()).map_err(|_| "expected an address, or a network such as 192.0.2.0/24".into())
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let span: Option<jiff::Span> = text.parse().or_else(|_| format!("{text}s").parse()).ok();
    let signed = span.and_then(|span| span.to_duration(jiff::SpanRelativeTo::days_are_24_hours()).ok());
    let duration = signed.and_then(|signed| Duration::try_from(signed).ok()).filter(|duration| !duration.is_zero());
    duration.ok_or_else(|| "expected a length of time such as 30s, 5m or 1h".into())
}

/// In bytes. A bare number would be taken for megabytes by some, so it is too small to be accepted.
pub fn size(text: &str) -> Result<u64, String> {
    let size = text.parse::<ByteSize>().map_err(|_| "expected a size such as 50MB or 1GiB")?.as_u64();
    Some(size).filter(|size| *size >= recording::MIN_SIZE).ok_or_else(|| "the least size is 1MB".into())
}

pub fn cause(text: &str) -> Result<CauseCode, String> {
    let known = || CauseCode::iter().filter(|code| !matches!(code, CauseCode::Other(_)));
    known().find(|code| code.as_ref().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
        format!("expected a cause's code, such as firewall-drop{}", model::text::near(text, known(), AsRef::as_ref))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_type_them() {
        assert_eq!(ports("30000-30010"), Ok(30000..=30010));
        assert_eq!(network("192.0.2.7/24").unwrap().to_string(), "192.0.2.0/24");
        assert_eq!(network("fd00::1").unwrap().to_string(), "fd00::1/128");
        assert_eq!(["50MB", "50m", "50 Mi"].map(size), [50_000_000, 50_000_000, 50 << 20].map(Ok));
        assert_eq!(["90", "1m30s", "1.5m"].map(duration), [90; 3].map(|seconds| Ok(Duration::from_secs(seconds))));
    }

    #[test]
    fn nonsense_is_refused() {
        assert!(["0", "65536", "9-1", "-5", "http"].iter().all(|text| ports(text).is_err()));
        assert!(["50", "lots", "-5MB"].iter().all(|text| size(text).is_err()));
        assert!(cause("firewal-drop").is_err_and(|error| error.contains("Did you mean firewall-drop")));
        assert!(["0", "-1s", "soon"].iter().all(|text| duration(text).is_err()));
    }
}
