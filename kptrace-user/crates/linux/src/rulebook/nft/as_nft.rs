//! Prints a rule as nft does.

use model::text;
use rules::{
    nft::{quote, word},
    rule::Type,
};

use super::{
    expression::Item,
    load::{self, Load},
};

pub fn print(items: &[Item], comment: Option<&str>) -> String {
    let mut words: Vec<String> = Vec::new();
    for item in items.iter().rev() {
        if !is_implied(item, words.last()) {
            words.push(statement(item));
        }
    }
    words.reverse();
    words.extend(comment.map(|comment| format!("comment {}", quote(comment))));
    words.join(" ")
}

/// `tcp dport` needs no `meta l4proto tcp` before it.
fn is_implied(item: &Item, next: Option<&String>) -> bool {
    let Item::Compare(load @ Load { bitwise: None, .. }, "==", value) = item else { return false };
    let header = match (&*load.name, load.value(value).as_str()) {
        ("meta nfproto", "ipv4") | ("meta protocol", "ip") => "ip ".into(),
        ("meta nfproto", "ipv6") | ("meta protocol", "ip6") => "ip6 ".into(),
        ("meta l4proto", protocol) => format!("{protocol} "),
        _ => return false,
    };
    next.is_some_and(|next| next.starts_with(&header))
}

fn statement(item: &Item) -> String {
    match item {
        Item::Compare(load, operator, value) => comparison(load, operator, value),
        Item::Range { load, is_negated, first, last } => {
            format!(
                "{} {}{}-{}",
                load.text(),
                if *is_negated { "!= " } else { "" },
                load.value(first),
                load.value(last)
            )
        }
        Item::Match(extension) if extension.name == "comment" => {
            format!("comment {}", quote(&text::from_c(extension.info)))
        }
        Item::Match(extension) => format!("xt match {}", quote(&extension.name)),
        Item::Target(extension) => format!("xt target {}", quote(&extension.name)),
        Item::Verdict(verdict, Some(chain)) => format!("{verdict} {}", word(chain)),
        Item::Verdict(verdict, None) => (*verdict).into(),
        Item::Counter => "counter".into(),
        Item::Limit { rate, unit, burst: 5 } => format!("limit rate {rate}/{unit}"),
        Item::Limit { rate, unit, burst } => format!("limit rate {rate}/{unit} burst {burst} packets"),
        Item::Statement(words) => words.clone(),
    }
}

fn comparison(load: &Load, operator: &str, value: &[u8]) -> String {
    let short = if operator == "==" { String::new() } else { format!("{operator} ") };
    match (load.prefix_length(), load.mask()) {
        (Some(length), _) if ["==", "!="].contains(&operator) => {
            format!("{} {short}{}/{length}", load.name, load.value(value))
        }
        (_, Some(mask)) if load.kind.is_flags() && operator == "!=" && load::is_zero(value) && !load::is_zero(mask) => {
            format!("{} {}", load.name, load::flags(load.kind, load.number(mask), ","))
        }
        // The kernel compares bytes, which orders numbers only if they are in the network's order.
        _ if operator.contains(['<', '>']) && load::is_in_machine_order(load.kind) && !load.is_swapped
            || load.kind == Type::DeviceName && load.bitwise.is_some() =>
        {
            "meta unknown 0".into()
        }
        _ if load.bitwise.is_some() || load.kind.is_flags() => {
            format!("{} {operator} {}", load.text(), load.value(value))
        }
        _ => format!("{} {short}{}", load.name, load.value(value)),
    }
}
