//! Puts the output of `nft -j list ruleset` into the words of `nft list ruleset`.

use std::{collections::HashMap, fmt::Write};

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::tokens::{quote, word};
use crate::ParseError;

/// Each object is parsed alone, since a tree of them all would take many times the file's size.
#[derive(Deserialize)]
struct Document<'a> {
    #[serde(borrow)]
    nftables: Vec<&'a RawValue>,
}

/// The JSON's tables as text, and the text around the JSON with all of its lines. `None` if there is no JSON.
pub fn extract(text: &str) -> Result<Option<(String, String)>, ParseError> {
    let opening = |(at, _): (usize, &str)| text[..at].trim_end().strip_suffix('{').map(str::len);
    let Some(start) = text.match_indices("\"nftables\"").find_map(opening) else { return Ok(None) };
    let lines_before = text[..start].matches('\n').count();
    let damaged = |error: serde_json::Error| {
        let cause = match error.is_eof() {
            true => "is cut short".into(),
            false => format!("is damaged at column {}; was a long line wrapped, or a part left out?", error.column()),
        };
        ParseError::Json { line: lines_before + error.line(), cause }
    };
    let mut documents = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Document>();
    let Some(document) = documents.next().transpose().map_err(damaged)? else { return Ok(None) };
    let (json, after) = text[start..].split_at(documents.byte_offset());
    let mut listing = Listing::default();
    for object in document.nftables {
        listing.add(&serde_json::from_str(object.get()).map_err(damaged)?);
    }
    Ok(Some((listing.text(), [&text[..start], &"\n".repeat(json.matches('\n').count()), after].concat())))
}

/// The blocks of the text, in order. A chain's rules may come long after the chain.
#[derive(Default)]
struct Listing {
    tables: Vec<(String, Vec<String>)>,
    /// By table and chain, the indices of both.
    chains: HashMap<(String, String), (usize, usize)>,
}

impl Listing {
    fn add(&mut self, object: &Value) {
        let (kind, body) = only_member(object);
        let table =
            format!("{} {}", scalar(&body["family"]), scalar(&body[if kind == "table" { "name" } else { "table" }]));
        let name = scalar(&body[if kind == "rule" { "chain" } else { "name" }]);
        if !["table", "chain", "rule", "set", "map"].contains(&kind) {
            return;
        }
        let at = self.tables.iter().position(|(known, _)| *known == table).unwrap_or_else(|| {
            self.tables.push((table.clone(), Vec::new()));
            self.tables.len() - 1
        });
        let blocks = &mut self.tables[at].1;
        let flags = body.get("flags").map(|flags| format!("flags {}\n", expression(flags))).unwrap_or_default();
        match kind {
            "table" => blocks.push(flags),
            "set" | "map" => {
                let elements = body.get("elem").map(|elements| format!("elements = {}\n", set(elements)));
                blocks.push(format!("{kind} {name} {{\n{flags}{}", elements.unwrap_or_default()));
            }
            _ => {
                let (_, index) = *self.chains.entry((table, name.clone())).or_insert_with(|| {
                    blocks.push(format!("chain {name} {{\n"));
                    (at, blocks.len() - 1)
                });
                blocks[index] += &if kind == "rule" { rule(body) } else { hook(body) };
            }
        }
    }

    fn text(&self) -> String {
        let mut text = String::new();
        for (table, blocks) in &self.tables {
            _ = writeln!(text, "table {table} {{");
            for block in blocks {
                text.extend([block.as_str(), if block.is_empty() || block.starts_with("flags") { "" } else { "}\n" }]);
            }
            text += "}\n";
        }
        text
    }
}

fn hook(chain: &Value) -> String {
    let devices = chain.get("dev").map(|devices| format!(" devices = {}", set(devices))).unwrap_or_default();
    let [kind, hook, priority] = ["type", "hook", "prio"].map(|key| scalar(&chain[key]));
    let policy = chain["policy"].as_str().filter(|policy| *policy == "drop").unwrap_or("accept");
    chain
        .get("hook")
        .map(|_| format!("type {kind} hook {hook}{devices} priority {priority}; policy {policy}\n"))
        .unwrap_or_default()
}

fn rule(rule: &Value) -> String {
    let mut words: Vec<String> = items(&rule["expr"]).iter().map(statement).collect();
    words.extend(rule["comment"].as_str().map(|comment| format!("comment {}", quote(comment))));
    words.extend(rule["handle"].as_u64().map(|handle| format!("# handle {handle}")));
    words.join(" ") + "\n"
}

fn only_member(object: &Value) -> (&str, &Value) {
    object
        .as_object()
        .and_then(|members| members.iter().next())
        .map_or(("unknown", object), |(key, value)| (key, value))
}

/// nft leaves out the brackets of a list of one.
fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(if list.is_null() { &[] } else { std::slice::from_ref(list) }, Vec::as_slice)
}

fn joined(list: &Value, joint: &str) -> String {
    items(list).iter().map(expression).collect::<Vec<_>>().join(joint)
}

fn scalar(value: &Value) -> String {
    match value {
        Value::String(text) if text.ends_with("\\*") => format!("\"{}\"", text.replace('"', "")),
        Value::String(text) => word(text).into(),
        Value::Bool(is_there) => if *is_there { "exists" } else { "missing" }.into(),
        Value::Number(number) => number.to_string(),
        _ => "unknown".into(),
    }
}

/// A member after its word, if it is there.
fn optional(body: &Value, key: &str, word: &str) -> String {
    body.get(key)
        .filter(|value| !value.is_null())
        .map(|value| format!(" {word}{}", expression(value)))
        .unwrap_or_default()
}

fn statement(object: &Value) -> String {
    let (kind, body) = only_member(object);
    let (part, over) = (|key: &str| expression(&body[key]), if body["inv"] == true { " over" } else { "" });
    match kind {
        "match" => {
            let has_flags = ["flags", "state", "status"].iter().any(|it| part("left").contains(it));
            let operator = match body["op"].as_str().unwrap_or("==") {
                "in" => "".into(),
                "==" if !has_flags && !part("left").contains('&') => "".into(),
                operator => format!(" {}", operator.replace(|it| !"=!<>".contains(it), "")),
            };
            let right = match &body["right"] {
                Value::String(name)
                    if part("left").contains("if") && !name.starts_with('@') && !name.ends_with("\\*") =>
                {
                    quote(name)
                }
                list @ Value::Array(_) if !operator.is_empty() => joined(list, " | "),
                right => expression(right),
            };
            format!("{}{operator} {right}", part("left"))
        }
        "accept" | "drop" | "return" | "continue" | "jump" | "goto" => expression(object),
        "counter" | "notrack" | "last" => kind.into(),
        "log" => {
            format!("log{}", body["prefix"].as_str().map(|it| format!(" prefix {}", quote(it))).unwrap_or_default())
        }
        "vmap" => format!("{} vmap {}", part("key"), part("data")),
        "mangle" => format!("{} set {}", part("key"), part("value")),
        "reject" => format!("reject{}{}", optional(body, "type", "with "), optional(body, "expr", "")).replace('"', ""),
        "dnat" | "snat" => {
            let is_prefix = optional(body, "type_flags", "").contains("prefix");
            let ip = optional(body, "addr", "");
            let ip = if body["addr"].is_string() && ip.contains(':') { format!(" [{}]", ip.trim()) } else { ip };
            let port = optional(body, "port", ":");
            let to = if ip.is_empty() { port } else { ip + port.trim() };
            format!("{kind}{}{} to{to}", optional(body, "family", ""), if is_prefix { " prefix" } else { "" })
        }
        "masquerade" | "redirect" => format!("{kind}{}", optional(body, "port", "to :")),
        "limit" | "quota" if body.is_string() => format!("{kind} name {}", scalar(body)),
        "limit" => format!("limit rate{over} {}/{}", part("rate"), part("per")),
        "quota" => format!("quota{over} {} {}", part("val"), part("val_unit")),
        "ct count" => format!("ct count{over} {}", part("val")),
        "ct helper" | "ct timeout" | "ct expectation" => format!("{kind} set {}", expression(body)),
        "set" | "meter" => {
            let inner: String = items(&body["stmt"]).iter().map(|inner| format!(" {}", statement(inner))).collect();
            match kind {
                "set" => format!("{} {} {{ {}{inner} }}", part("op"), part("set"), part("elem")),
                _ => format!("meter {} {{ {}{inner} }}", part("name"), part("key")),
            }
        }
        "flow" => format!("flow add {}", part("flowtable")),
        "xt" if body.is_object() => format!("xt {} {}", part("type"), part("name")),
        "xt" => "unknown xt".into(),
        other => word(other).into(),
    }
}

fn set(elements: &Value) -> String {
    let element = |element: &Value| match element.as_array().map(Vec::as_slice) {
        Some([key, data]) => format!("{} : {}", expression(key), expression(data)),
        _ => expression(element),
    };
    format!("{{ {} }}", items(elements).iter().map(element).collect::<Vec<_>>().join(", "))
}

fn expression(value: &Value) -> String {
    let (kind, body) = only_member(value);
    let part = |key: &str| expression(&body[key]);
    match kind {
        _ if value.is_array() => joined(value, ","),
        _ if !value.is_object() => scalar(value),
        "payload" if body.get("base").is_some() => format!("@{},{},{}", part("base"), part("offset"), part("len")),
        "payload" => format!("{} {}", part("protocol"), part("field")),
        "meta" if ["iif", "oif", "iifname", "oifname"].iter().any(|key| body["key"] == *key) => part("key"),
        "meta" | "rt" | "socket" | "osf" => format!("{kind} {}", part("key")),
        "ct" => {
            format!("ct{}{} {}", optional(body, "dir", ""), optional(body, "family", ""), part("key").replace('"', ""))
        }
        "fib" => format!("fib {} {}", joined(&body["flags"], " . "), part("result")),
        "numgen" => format!(
            "numgen {} mod {}{}",
            part("mode"),
            part("mod"),
            optional(body, "offset", "offset ").replace(" offset 0", "")
        ),
        "jhash" | "symhash" => format!("{kind}{} mod {}", optional(body, "expr", ""), part("mod")),
        "exthdr" if body.get("field").is_some() => format!("{} {}", part("name"), part("field")),
        "exthdr" => format!("exthdr {}", part("name")),
        "tcp option" | "ip option" => format!("{kind} {}{}", part("name"), optional(body, "field", "")),
        "concat" => joined(body, " . "),
        "range" => joined(body, "-"),
        "prefix" => format!("{}/{}", part("addr"), part("len")),
        "set" => set(body),
        "map" => format!("{} map {}", part("key"), part("data")),
        "elem" => {
            part("val") + &body["comment"].as_str().map(|it| format!(" comment {}", quote(it))).unwrap_or_default()
        }
        "&" | "|" | "^" | "<<" | ">>" => {
            let operand = |operand: &Value| match only_member(operand).0 {
                _ if operand.is_array() => format!("({})", joined(operand, " | ")),
                inner @ ("&" | "|" | "^") if inner != kind => format!("({})", expression(operand)),
                _ => expression(operand),
            };
            items(body).iter().map(operand).collect::<Vec<_>>().join(&format!(" {kind} "))
        }
        "jump" | "goto" => format!("{kind} {}", part("target")),
        other => word(other).into(),
    }
}
