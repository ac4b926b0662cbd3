//! Splits a rule's text into its options, and reads the values that many options share.

use std::{borrow::Cow, iter::Peekable, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

/// One option of a rule, such as `! --dport 80`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RuleOption<'a> {
    pub is_negated: bool,
    pub name: &'a str,
    /// As written, with any quotes. Empty if there is none.
    pub value: &'a str,
    /// A few options, such as `--tcp-flags`, take two values.
    pub second_value: &'a str,
}

/// Their values are free text, so they may look like options.
const TEXT_OPTIONS: [&str; 9] =
    ["-A", "-i", "-o", "--comment", "--log-prefix", "--nflog-prefix", "--nfacct-name", "--name", "--string"];

/// The options after `-A CHAIN`.
pub fn options(rule: &str) -> impl Iterator<Item = RuleOption<'_>> {
    fn value<'a>(words: &mut Peekable<Words<'a>>) -> &'a str {
        words.next_if(|word| !word.starts_with('-') && *word != "!").unwrap_or_default()
    }
    let mut words = Words::new(rule).peekable();
    let all = std::iter::from_fn(move || {
        let is_negated = words.next_if_eq(&"!").is_some();
        let name = words.next()?;
        let first = if TEXT_OPTIONS.contains(&name) { words.next().unwrap_or_default() } else { value(&mut words) };
        Some(RuleOption { is_negated, name, value: first, second_value: value(&mut words) })
    });
    all.skip(1)
}

/// Words as written. Only double quotes group them, unlike in a shell.
pub struct Words<'a>(&'a str);

impl<'a> Words<'a> {
    pub fn new(text: &'a str) -> Self {
        Self(text)
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        let text = self.0.trim_start();
        let mut quotes = Quotes::default();
        // Web pages turn spaces into no-break spaces, so ASCII's are not enough.
        let end = text.find(|next: char| !quotes.covers(next) && next.is_whitespace()).unwrap_or(text.len());
        self.0 = &text[end..];
        (end > 0).then(|| &text[..end])
    }
}

#[derive(Default)]
struct Quotes {
    are_open: bool,
    is_escaped: bool,
}

impl Quotes {
    /// Whether quotes are open after the next character.
    fn covers(&mut self, next: char) -> bool {
        self.are_open ^= next == '"' && !self.is_escaped;
        self.is_escaped = next == '\\' && self.are_open && !self.is_escaped;
        self.are_open
    }
}

pub(super) fn ends_inside_quotes(text: &str) -> bool {
    let mut quotes = Quotes::default();
    text.bytes().fold(false, |_, byte| quotes.covers(byte.into()))
}

pub fn unquote(word: &str) -> Cow<'_, str> {
    let Some(inner) = word.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) else { return word.into() };
    if !inner.contains('\\') {
        return inner.into();
    }
    let mut characters = inner.chars();
    std::iter::from_fn(|| characters.next().and_then(|next| if next == '\\' { characters.next() } else { Some(next) }))
        .collect()
}

/// An address with a prefix length, a netmask of leading ones, or neither.
pub fn network(text: &str) -> Option<IpNet> {
    let Some((ip, mask)) = text.split_once('/') else { return text.parse::<IpAddr>().ok().map(IpNet::from) };
    let length = mask.parse().ok().or_else(|| ipnet::ip_mask_to_prefix(mask.parse().ok()?).ok())?;
    IpNet::new(ip.parse().ok()?, length).ok()
}

/// 0 stands for every protocol.
pub fn protocol(text: &str) -> Option<u8> {
    const NAMES: [(&str, u8); 20] = [
        ("tcp", 6),
        ("udp", 17),
        ("all", 0),
        ("icmp", 1),
        ("igmp", 2),
        ("ipencap", 4),
        ("ipv4", 4),
        ("dccp", 33),
        ("ipv6", 41),
        ("gre", 47),
        ("esp", 50),
        ("ah", 51),
        ("ipv6-icmp", 58),
        ("icmpv6", 58),
        ("ospf", 89),
        ("ipip", 94),
        ("pim", 103),
        ("vrrp", 112),
        ("sctp", 132),
        ("udplite", 136),
    ];
    NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, number)| *number).or(text.parse().ok())
}

/// `80`, `80:90`, `:90` or `80:`.
pub fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let bound = |text: &str, default| if text.is_empty() { Some(default) } else { text.parse().ok() };
    match text.split_once(':') {
        Some((first, last)) => Some(bound(first, 0)?..=bound(last, u16::MAX)?),
        None => text.parse().ok().map(|port| port..=port),
    }
}
