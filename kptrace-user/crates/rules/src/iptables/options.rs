//! Splits a rule's text into its options, and reads the values that many options share.

use std::{borrow::Cow, fmt, iter::Peekable, net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;

use crate::rule::Type;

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

/// Their values are names, which iptables prints as they are, even with a quote in them.
const NAME_OPTIONS: [&str; 7] = ["-A", "-N", "-j", "-g", "-i", "-o", "--match-set"];
/// Their values are free text, so they may look like options.
const TEXT_OPTIONS: [&str; 7] =
    ["-A", "--comment", "--log-prefix", "--nflog-prefix", "--nfacct-name", "--name", "--string"];

/// The options after `-A CHAIN`.
pub fn options(rule: &str) -> impl Iterator<Item = RuleOption<'_>> {
    fn value<'a>(words: &mut Peekable<Words<'a>>) -> &'a str {
        words.next_if(|word| !word.starts_with('-') && *word != "!").unwrap_or_default()
    }
    let (mut words, mut is_next_negated) = (Words::new(rule).peekable(), false);
    let all = std::iter::from_fn(move || {
        let mut is_negated = std::mem::take(&mut is_next_negated) || words.next_if_eq(&"!").is_some();
        let name = words.next()?;
        // ebtables and old versions of iptables put the `!` between an option and its value.
        if !TEXT_OPTIONS.contains(&name) && words.next_if_eq(&"!").is_some() {
            is_next_negated = words.peek().is_some_and(|word| word.starts_with('-'));
            is_negated |= !is_next_negated;
        }
        let is_text = TEXT_OPTIONS.contains(&name) || ["-i", "-o"].contains(&name);
        let first = if is_text { words.next().unwrap_or_default() } else { value(&mut words) };
        Some(RuleOption { is_negated, name, value: first, second_value: value(&mut words) })
    });
    all.skip(1)
}

/// Words as written. Only double quotes group them, and only from a word's start.
pub struct Words<'a> {
    rest: &'a str,
    is_name_next: bool,
    has_open_quotes: bool,
}

impl<'a> Words<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { rest: text, is_name_next: false, has_open_quotes: false }
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a str;

    fn next(&mut self) -> Option<&'a str> {
        // Web pages turn spaces into no-break spaces, so ASCII's are not enough.
        let text = self.rest.trim_start();
        let end = match text.starts_with('"') && !self.is_name_next {
            true => end_of_quotes(text).inspect(|_| self.has_open_quotes = false).unwrap_or_else(|| {
                self.has_open_quotes = true;
                text.len()
            }),
            false => text.find(char::is_whitespace).unwrap_or(text.len()),
        };
        let word;
        (word, self.rest) = text.split_at(end);
        self.is_name_next = !self.is_name_next && NAME_OPTIONS.contains(&word);
        (end > 0).then_some(word)
    }
}

/// One past the quote that closes the one at the start of `text`.
pub(crate) fn end_of_quotes(text: &str) -> Option<usize> {
    let mut is_escaped = false;
    let closes = |byte: u8| {
        let was_escaped = std::mem::take(&mut is_escaped);
        is_escaped = byte == b'\\' && !was_escaped;
        byte == b'"' && !was_escaped
    };
    text.bytes().skip(1).position(closes).map(|at| at + 2)
}

pub(super) fn ends_inside_quotes(text: &str) -> bool {
    let mut words = Words::new(text);
    text.contains('"') && words.by_ref().last().is_some() && words.has_open_quotes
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
    if text == "all" { Some(0) } else { Type::Protocol.number(text)?.try_into().ok() }
}

/// `80`, `80:90`, `:90` or `80:`.
pub fn port_range(text: &str) -> Option<RangeInclusive<u16>> {
    let bound =
        |text: &str, default| if text.is_empty() { Some(default) } else { Type::Port.number(text)?.try_into().ok() };
    match text.split_once(':') {
        Some((first, last)) => Some(bound(first, 0)?..=bound(last, u16::MAX)?),
        None => bound(text, 0).filter(|_| !text.is_empty()).map(|port| port..=port),
    }
}

impl fmt::Display for RuleOption<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.is_negated { "! " } else { "" }, self.name)?;
        [self.value, self.second_value].iter().filter(|it| !it.is_empty()).try_for_each(|value| write!(f, " {value}"))
    }
}
