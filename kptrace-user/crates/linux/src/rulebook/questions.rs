//! Questions about the node's rules, whoever wrote them.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{Arc, Weak},
};

use model::{
    facts::{
        evaluation::{Evaluation, Finding},
        hook_query::{Fate, HookQuery},
        rules::{Action, Backend, Chain, ChainId, Excerpt, RuleId, TableId},
    },
    net::Protocol,
    net::{Family, Hook},
};
use rules::{
    Ruleset, Site,
    evaluate::{evaluate, evaluate_link},
    owner::kube_proxy,
};

use super::{Rulebook, Tables};

/// A firewall's chains are few. A network policy's may be thousands, and name no NodePort.
const MAX_CHAINS: usize = 200;

const MAX_EVALUATIONS: usize = 1024;

/// Each failure has its evaluation confirmed, which for the same rules need not be made again.
pub type Evaluations = HashMap<Question, (Weak<Ruleset>, Evaluation)>;

#[derive(PartialEq, Eq, Hash)]
pub enum Question {
    Hook(HookQuery),
    Link(HookQuery, Option<String>),
}

/// The least that holds a table.
fn scope(table: &TableId) -> (Family, Tables) {
    let tables = match table.backend {
        Backend::IptablesLegacy if table.name == "nat" => Tables::All,
        Backend::IptablesLegacy => Tables::WithoutLegacyNat,
        _ => Tables::WithoutLegacy,
    };
    (table.family.ip_family().unwrap_or(Family::Ipv4), tables)
}

impl Rulebook {
    pub fn evaluate(&mut self, query: &HookQuery) -> io::Result<Evaluation> {
        // In INPUT and FORWARD, no table that can drop comes after nat.
        let needs_nat = query.fate == Fate::Passed || query.hook == Hook::Output;
        let tables = if needs_nat { Tables::All } else { Tables::WithoutLegacyNat };
        self.evaluation(query.family, tables, Question::Hook(query.clone()))
    }

    pub fn evaluate_link(&mut self, query: &HookQuery, port: Option<&str>) -> io::Result<Evaluation> {
        self.evaluation(query.family, Tables::WithoutLegacy, Question::Link(query.clone(), port.map(Into::into)))
    }

    fn evaluation(&mut self, family: Family, tables: Tables, question: Question) -> io::Result<Evaluation> {
        let known = self.evaluations.remove(&question);
        let work = |rules: &Arc<Ruleset>| match (&known, &question) {
            (Some((of, evaluation)), _) if of.as_ptr() == Arc::as_ptr(rules) => evaluation.clone(),
            (_, Question::Hook(query)) => evaluate(rules, query),
            (_, Question::Link(query, port)) => evaluate_link(rules, query, port.as_deref()),
        };
        let (of, mut evaluation, generation, since) =
            self.read_dated(family, tables, |rules, it| (Arc::downgrade(rules), work(rules), it.generation, it.since))?;
        if self.evaluations.len() == MAX_EVALUATIONS {
            self.evaluations.clear();
        }
        self.evaluations.insert(question, (of, evaluation.clone()));
        for finding in &mut evaluation.findings {
            let excerpt = &mut finding.excerpt;
            // Any change starts a generation, and most are kube-proxy's. Its own are dated by the Services, and
            // the counters' readings show which of the others' rules stood in place, but not which policy.
            let is_dated_by_table = excerpt.rule().is_none() || kube_proxy::keeps(&excerpt.chain);
            excerpt.since = match excerpt.chain.table.backend {
                Backend::IptablesLegacy => None,
                _ if is_dated_by_table => self.nft.table_since(&excerpt.chain.table),
                _ => Some(since),
            };
            self.printer.improve(excerpt, &mut finding.texts, generation);
        }
        Ok(evaluation)
    }

    pub fn chain(&mut self, id: &ChainId) -> io::Result<Option<Chain>> {
        let (family, tables) = scope(&id.table);
        self.read(family, tables, |rules| rules.chain(id).map(rules::Chain::summary))
    }

    /// It has no trail.
    pub fn rule(&mut self, id: &RuleId) -> io::Result<Option<Finding>> {
        let ((family, tables), cache) = (scope(&id.chain.table), self.nft.clone());
        let found = self.read_dated(family, tables, |rules, snapshot| {
            let chain = rules.chain(&id.chain)?;
            let index = match id.handle {
                Some(_) => chain.rules.iter().position(|rule| rule.handle == id.handle)?,
                None => chain.rules.len(),
            };
            let since = cache.table_since(&id.chain.table).filter(|_| tables == Tables::WithoutLegacy);
            Some((chain.excerpt(id.chain.clone(), index), since, snapshot.generation))
        })?;
        Ok(found.map(|((excerpt, mut texts), since, generation)| {
            self.printer.improve(&excerpt, &mut texts, generation);
            Finding { excerpt: Excerpt { since, ..excerpt }, texts, trail: Vec::new(), near_miss: None, limit: None }
        }))
    }

    /// Those that hold rules or a drop policy on IP's hooks.
    pub fn backends(&mut self, family: Family) -> io::Result<Vec<Backend>> {
        self.read(family, Tables::All, |rules| {
            let mut backends = Vec::new();
            for id in base_chains(rules, family, None) {
                let is_in_use =
                    || rules.chain(&id).is_some_and(|chain| chain.drops_by_policy || !chain.rules.is_empty());
                if !backends.contains(&id.table.backend) && is_in_use() {
                    backends.push(id.table.backend);
                }
            }
            backends
        })
    }

    /// The rules of others on the INPUT hook that accept, drop or reject one TCP port by its number.
    pub fn input_rules(&mut self, protocol: Protocol, family: Family, port: u16) -> io::Result<Vec<Excerpt>> {
        self.read(family, Tables::WithoutLegacyNat, |rules| {
            let mut queue: Vec<_> =
                base_chains(rules, family, Some(Hook::Input)).filter(|id| id.table.name != "nat").collect();
            let (mut seen, mut found) = (HashSet::new(), Vec::new());
            while let Some(id) = queue.pop().filter(|_| seen.len() < MAX_CHAINS && found.len() < 8) {
                let is_new = !kube_proxy::keeps(&id) && seen.insert(id.clone());
                let Some(chain) = is_new.then(|| rules.chain(&id)).flatten() else { continue };
                for (index, rule) in chain.rules.iter().map(|rule| rule.summary()).enumerate() {
                    queue.extend(rule.target().map(|target| id.table.chain(target)));
                    let is_verdict = matches!(rule.action, Action::Accept | Action::Drop | Action::Reject);
                    if is_verdict
                        && found.len() < 8
                        && rule.ports_of(protocol).iter().any(|range| range.contains(&port))
                    {
                        found.push(chain.excerpt(id.clone(), index).0);
                    }
                }
            }
            found
        })
    }
}

/// Those on one of IP's hooks, or on any.
fn base_chains(rules: &Ruleset, family: Family, hook: Option<Hook>) -> impl Iterator<Item = ChainId> {
    rules.tables_for(family).filter(|table| !table.is_link_layer()).flat_map(move |table| {
        let bases = table.base_chains.iter().filter(move |base| hook.is_none_or(|hook| base.site == Site::Hook(hook)));
        bases.map(move |base| table.id(family, &base.name).chain(&base.name))
    })
}
