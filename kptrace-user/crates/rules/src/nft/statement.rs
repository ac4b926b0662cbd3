//! Reads the statements of a rule. One that is not known here may do anything.

use super::{
    expression::{Operand, Reader, has_entry},
    tokens::Cursor,
    value,
};
use crate::{
    Truth,
    rule::{
        Action, Choice, Clause, Data, Expression, Field, Match, Nat, Operator, Pattern, Rule, Set, SetId, SetRef, Side,
        Test, Type,
    },
};

/// Setting one of these changes nothing that a decided match can see.
const HARMLESS_TO_SET: &str = "nftrace priority secmark dscp ecn ttl hoplimit flowlabel size helper timeout \
                               expectation event label zone id pcp";
const NAT_FLAGS: [&str; 5] = ["random", "fully-random", "persistent", "netmap", ","];

pub fn parse_rule(text: &str) -> Rule {
    let mut parser = Parser { cursor: Cursor::new(text), rule: Rule::default(), matches: Vec::new(), start: 0 };
    while !parser.cursor.peek().is_empty() {
        parser.start = parser.cursor.position;
        match parser.statement() {
            Some(Action::None) => {}
            Some(action) => parser.end_clause(action),
            // Where it ends is not known either.
            None => {
                parser.end_clause(Action::Unknown);
                break;
            }
        }
    }
    if !parser.matches.is_empty() || parser.rule.clauses.is_empty() {
        parser.end_clause(Action::None);
    }
    Rule { text: text.into(), ..parser.rule }
}

/// nft puts some of iptables' matches and targets into its own words, and loses a negation, a state or a mask on
/// the way.
pub fn distrust_translations(rule: &mut Rule) {
    let is_unicast = rule.text.contains("unicast");
    let is_changed = |field| match field {
        Field::CtStatus | Field::CtDirection | Field::OriginalAddress(_) | Field::OriginalPort(_) => true,
        Field::AddressType { .. } => is_unicast,
        _ => false,
    };
    for it in rule.clauses.iter_mut().flat_map(|clause| &mut clause.matches) {
        if it.test.reads(&is_changed) || matches!(&it.test, Test::Lookup { key, .. } if key.len() > 1) {
            it.test = Test::UNKNOWN;
        }
    }
    for clause in &mut rule.clauses {
        let (own, value) = match &mut clause.action {
            Action::SetMark(value) => (Field::Mark, value),
            Action::SetCtMark(value) => (Field::CtMark, value),
            _ => continue,
        };
        if matches!(value, Expression::Binary(_, operands) if operands[0] != own.into() || !matches!(operands[1], Expression::Constant(_)))
        {
            *value = Field::Unknown.into();
        }
    }
}

struct Parser<'a> {
    cursor: Cursor<'a>,
    rule: Rule,
    /// Those since the last action.
    matches: Vec<Match>,
    /// Where the statement starts that is being read.
    start: usize,
}

impl Parser<'_> {
    fn end_clause(&mut self, action: Action) {
        self.rule.clauses.push(Clause { matches: std::mem::take(&mut self.matches), action });
    }

    fn require(&mut self, test: Test) -> Option<Action> {
        const SHOWN: usize = 80;
        let text = self.cursor.since(self.start);
        let text = match text.char_indices().nth(SHOWN) {
            Some((end, _)) => format!("{}…", &text[..end]).into(),
            None => text.into(),
        };
        self.matches.push(Match { test, text });
        Some(Action::None)
    }

    /// Reads with `read`, and requires what its expressions imply.
    fn read<T>(&mut self, read: impl FnOnce(&mut Reader) -> Option<T>) -> Option<T> {
        let mut reader = Reader::new(&mut self.cursor);
        let result = read(&mut reader)?;
        reader.implied.into_iter().for_each(|test| _ = self.require(test));
        Some(result)
    }

    fn statement(&mut self) -> Option<Action> {
        if let Some(verdict) = value::verdict(&mut self.cursor) {
            return Some(verdict);
        }
        let cursor = &mut self.cursor;
        match (cursor.take(), cursor.peek()) {
            ("comment", _) => self.rule.comment = Some(cursor.take_unquoted().into()),
            ("counter", _) => cursor.skip_options(&["packets", "bytes", "name"]),
            ("log", _) => {
                while let Some(option) =
                    cursor.eat_any(&["prefix", "level", "group", "snaplen", "queue-threshold", "flags"])
                {
                    _ = option == "flags" && cursor.eat_any(&["tcp", "ip"]).is_some();
                    cursor.skip_list();
                }
            }
            ("last", _) => _ = cursor.eat("used") && !cursor.take().is_empty(),
            ("flow", "add" | "offload") => (_, _) = (cursor.take(), cursor.take()),
            ("notrack", _) => return Some(Action::NoTrack),
            ("reject", _) => return Some(self.reject()),
            ("dnat", _) => return self.nat(Side::Destination),
            ("snat", _) => return self.nat(Side::Source),
            ("masquerade", _) => return self.local_nat(Side::Source),
            ("redirect", _) => return self.local_nat(Side::Destination),
            ("queue" | "tproxy" | "synproxy" | "fwd", _) => {
                while !["", "comment"].contains(&cursor.peek()) {
                    cursor.take();
                }
                return Some(Action::Divert);
            }
            ("limit" | "quota", _) | ("ct", "count") => return self.limit(),
            ("add" | "update" | "delete" | "meter", _) => return self.set_update(),
            ("xt", _) => return self.extension(),
            _ => {
                cursor.position = self.start;
                return self.about_expression();
            }
        }
        Some(Action::None)
    }

    fn reject(&mut self) -> Action {
        if !self.cursor.eat("with") {
            return Action::Reject(None);
        }
        let start = self.cursor.position;
        (_, _, _) = (self.cursor.take(), self.cursor.eat("type"), self.cursor.take());
        let answer = self.cursor.since(start);
        let family = |name| Type::Family.number(name).map(|number| Test::compare(Field::Family, number, false));
        // nft adds a match for the packets that can get such an answer, and does not print it.
        let implied = match answer.split(' ').next() {
            Some("tcp") => Type::Protocol.number("tcp").map(|number| Test::compare(Field::Protocol, number, false)),
            Some("icmp") => family("ipv4"),
            Some("icmpv6") => family("ipv6"),
            _ => None,
        };
        implied.and_then(|test| self.require(test));
        Action::Reject(Some(answer.into()))
    }

    fn limit(&mut self) -> Option<Action> {
        const WORDS: &str =
            "count rate over until burst packets used bytes kbytes mbytes second minute hour day week /";
        let is_part = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_digit())
                || word.split('/').any(|part| WORDS.split_whitespace().any(|known| known == part))
        };
        self.cursor.skip_options(&["name"]);
        while is_part(self.cursor.peek()) || self.cursor.peek() == "/" {
            self.cursor.take();
        }
        self.require(Test::Limit)
    }

    /// `update @set { ip saddr limit rate 10/second }`. Without a limit inside, it fails only if the set is full.
    fn set_update(&mut self) -> Option<Action> {
        (_, _) = (self.cursor.take(), self.cursor.skip_options(&["size"]));
        let inside = (self.cursor.peek() == "{").then(|| self.cursor.position + 1)?;
        let has_limit = self.cursor.take_block().iter().any(|word| ["limit", "count", "quota"].contains(word));
        let end = std::mem::replace(&mut self.cursor.position, inside);
        self.read(|reader| reader.key());
        self.cursor.position = end;
        if has_limit { self.require(Test::Limit) } else { Some(Action::None) }
    }

    /// `xt match "recent"`: nft does not show an iptables extension's options.
    fn extension(&mut self) -> Option<Action> {
        let (kind, name) = (self.cursor.take(), self.cursor.take_unquoted());
        let unknown = |side| Action::Nat(Nat { side, ip: Choice::Unknown, port: Choice::Unknown });
        match (kind, &*name) {
            ("match", "comment") | ("watcher", _) => Some(Action::None),
            ("match", "limit" | "hashlimit" | "connlimit") => self.require(Test::Limit),
            ("match", _) => self.require(Test::UNKNOWN),
            (_, "DNAT" | "REDIRECT") => Some(unknown(Side::Destination)),
            (_, "SNAT") => Some(unknown(Side::Source)),
            (_, "MARK") => Some(Action::SetMark(Field::Unknown.into())),
            (_, "CT") => Some(Action::Unknown),
            (_, name) => match crate::iptables::parse_rule(&format!("-A - -j {name}"), false).clauses.pop()?.action {
                Action::Jump(_) => Some(Action::Unknown),
                action => Some(action),
            },
        }
    }

    fn nat(&mut self, side: Side) -> Option<Action> {
        if let Some(family) = self
            .cursor
            .eat_any(&["ip", "ip6"])
            .filter(|_| !self.cursor.peek().ends_with("addr") || self.cursor.peek() == "addr")
        {
            let number = Type::Family.number(if family == "ip" { "ipv4" } else { "ipv6" })?;
            self.require(Test::compare(Field::Family, number, false));
        }
        while self.cursor.eat_any(&["addr", ".", "port", "prefix", "interval", "to"]).is_some() {}
        let is_prefix = self.cursor.since(self.start).contains("prefix");
        let unknown = Nat { side, ip: Choice::Unknown, port: Choice::Kept };
        let start = self.cursor.position;
        let action = match self.read(|reader| reader.key()) {
            Some(key) if self.cursor.eat("map") => {
                // A port for every element follows the map.
                let map_start = self.cursor.position;
                _ = if self.cursor.peek() == "{" { self.cursor.take_block().len() } else { self.cursor.take().len() };
                let named = self.cursor.since(map_start).strip_prefix('@').and_then(|name| name.rsplit_once(':'));
                let port = named.map(|(_, port)| port).or_else(|| self.cursor.peek().strip_prefix(':'));
                let data = Data::Nat(Nat { port: Choice::parse(port.unwrap_or_default()), ..unknown });
                self.cursor.position = map_start;
                let action = self.map(key, data)?;
                _ = self.cursor.peek().starts_with(':') && !self.cursor.take().is_empty();
                action
            }
            Some(_) => Action::Nat(Nat { port: Choice::Unknown, ..unknown }),
            None => {
                self.cursor.position = start;
                Action::Nat(Nat::parse(side, self.cursor.take()))
            }
        };
        while self.cursor.eat_any(&NAT_FLAGS).is_some() {}
        Some(if is_prefix { Action::Nat(unknown) } else { action })
    }

    fn local_nat(&mut self, side: Side) -> Option<Action> {
        let port = if self.cursor.eat("to") { self.cursor.take().trim_start_matches(':') } else { "" };
        // A port that an expression chooses goes on for more words.
        port.chars().all(|next| next.is_ascii_digit() || next == '-').then_some(())?;
        while self.cursor.eat_any(&NAT_FLAGS).is_some() {}
        Some(Action::Nat(Nat { side, ip: Choice::Local, port: Choice::parse(port) }))
    }

    fn about_expression(&mut self) -> Option<Action> {
        let mut key = self.read(|reader| reader.key())?;
        let last_word = self.cursor.since(self.start).rsplit(' ').next()?;
        if self.cursor.eat("vmap") {
            return self.map(key, Data::Verdict);
        }
        if self.cursor.eat("set") {
            return self.assignment(key.pop()?.expression, last_word);
        }
        let operator =
            self.cursor.eat_any(&["==", "!=", "<", ">", "<=", ">=", "!", "eq", "ne", "lt", "gt", "le", "ge"]);
        let is_negated = matches!(operator, Some("!=" | "ne"));
        let test = match self.cursor.peek() {
            "" | "map" => return None,
            word if word == "{" || word.starts_with('@') => {
                let set = self.set(&key, None)?;
                Test::Lookup { key: expressions(key), set, is_negated }
            }
            _ if key.len() > 1 => {
                let part = |(index, it): (usize, Operand)| {
                    (index == 0 || self.cursor.eat("."))
                        .then(|| Test::compare(it.expression, value::pattern(&mut self.cursor, it.kind), false))
                };
                Test::All(key.into_iter().enumerate().map(part).collect::<Option<_>>()?).negated_if(is_negated)
            }
            _ => self.comparison(key.pop()?, operator, is_negated),
        };
        self.require(test)
    }

    fn comparison(&mut self, Operand { expression, kind }: Operand, operator: Option<&str>, is_negated: bool) -> Test {
        if kind.is_flags() {
            return self.flags(expression, kind, operator).unwrap_or(Test::UNKNOWN);
        }
        let pattern = value::pattern(&mut self.cursor, kind);
        while kind == Type::Other && self.cursor.eat_any(&[",", "|"]).is_some() {
            self.cursor.take();
        }
        let pattern = match (operator, pattern.exact()) {
            (Some("<" | "lt"), Some(0)) => return Test::Is(Truth::No),
            (Some("<" | "lt"), Some(bound)) => Pattern::Range(0, bound - 1),
            (Some("<=" | "le"), Some(bound)) => Pattern::Range(0, bound),
            (Some(">" | "gt"), Some(bound)) => Pattern::Range(bound.saturating_add(1), u128::MAX),
            (Some(">=" | "ge"), Some(bound)) => Pattern::Range(bound, u128::MAX),
            (None | Some("==" | "!=" | "eq" | "ne"), _) => pattern,
            _ => Pattern::Unknown,
        };
        match expression.chance_of(&pattern) {
            Some(chance) => Test::Chance(if is_negated { 1.0 - chance } else { chance }),
            None => Test::compare(expression, pattern, is_negated),
        }
    }

    fn flags(&mut self, of: Expression, kind: Type, operator: Option<&str>) -> Option<Test> {
        let start = self.cursor.position;
        let bits = value::flags(&mut self.cursor, kind, &[",", "|"]);
        let (is_list, is_negated) = (self.cursor.since(start).contains(','), matches!(operator, Some("!=" | "ne")));
        if self.cursor.eat("/") {
            let mask = value::flags(&mut self.cursor, kind, &[",", "|"])?;
            return Some(Test::compare(of.with(Operator::And, mask), bits?, is_negated));
        }
        let has_none = Test::compare(of.clone().with(Operator::And, bits?), 0, false);
        Some(match operator {
            None if bits != Some(0) => Test::has_any(of, bits?),
            Some("!") => has_none,
            // nft shows iptables' "none of these" in the same words as its own "not exactly these".
            Some("!=") if is_list && matches!(of, Expression::Field(_)) => Test::Any(vec![has_none, Test::UNKNOWN]),
            None | Some("==" | "!=" | "eq" | "ne") => Test::compare(of, bits?, is_negated),
            _ => return None,
        })
    }

    fn assignment(&mut self, target: Expression, name: &str) -> Option<Action> {
        let (data, action): (_, fn(Expression) -> Action) = match target {
            Expression::Field(Field::Mark) => (Data::Mark, Action::SetMark),
            Expression::Field(Field::CtMark) => (Data::CtMark, Action::SetCtMark),
            _ if HARMLESS_TO_SET.split_whitespace().any(|known| known == name) => {
                self.read(|reader| reader.binary(Some(Type::Other), 0))?;
                while self.cursor.eat(",") && !self.cursor.take().is_empty() {}
                return (!["map", "."].contains(&self.cursor.peek())).then_some(Action::None);
            }
            _ => return None,
        };
        let mut key = vec![self.read(|reader| reader.binary(Some(Type::Mark), 0))?];
        if self.cursor.eat(".") {
            key.extend(self.read(|reader| reader.key())?);
        }
        if self.cursor.eat("map") {
            return self.map(key, data);
        }
        let value = key.pop()?.expression;
        if value.reads(&|field| field == Field::CtMark) {
            self.require(has_entry());
        }
        Some(action(value))
    }

    fn map(&mut self, key: Vec<Operand>, data: Data) -> Option<Action> {
        let map = self.set(&key, Some(data))?;
        Some(Action::Map { key: expressions(key), map })
    }

    fn set(&mut self, key: &[Operand], data: Option<Data>) -> Option<SetRef> {
        let key: Vec<Type> = key.iter().map(|part| part.kind).collect();
        if self.cursor.eat("{") {
            let elements = value::elements(&mut self.cursor, &key, data);
            return self.cursor.eat("}").then(|| SetRef::Anonymous(Set { elements, ..Set::default() }));
        }
        let word = self.cursor.take_unquoted();
        let name = word.strip_prefix('@')?;
        let name = name.rsplit_once(':').filter(|_| matches!(data, Some(Data::Nat(_)))).map_or(name, |(name, _)| name);
        Some(SetRef::Named(SetId { name: name.into(), key, data }))
    }
}

fn expressions(key: Vec<Operand>) -> Vec<Expression> {
    key.into_iter().map(|part| part.expression).collect()
}
