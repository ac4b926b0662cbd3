//! Reads the node's firewall and NAT rules, in every backend. Nothing here changes a rule, creates
//! a table or loads a module.

mod counters;
mod dumps;
mod endpoints;
mod kube_proxy;
pub mod legacy;
mod native;
pub mod nft;
pub mod pace;
mod printer;
pub mod published;
pub mod service_ports;
mod survey;
pub mod tools;

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::Arc,
};

use model::{
    facts::rules::{Backend, Chain, ChainId, Excerpt, ProxyRules, RuleId, TableFamily},
    net::{Address, Family},
    time::Moment,
};

pub use counters::Counters;
pub use dumps::Tables;
pub use printer::Printer;

const MAX_CACHED_CHAINS: usize = 512;

/// The rules, read as they are asked for and kept until they change.
#[derive(Default)]
pub struct Rulebook {
    nft: nft::Reader,
    legacy: legacy::Reader,
    generation: Option<u32>,
    chains: HashMap<ChainId, Option<Arc<Chain>>>,
    proxies: HashMap<(Backend, Family), Option<Arc<ProxyRules>>>,
    targets: HashMap<(Backend, Family), HashSet<Address>>,
    nft_dumps: HashMap<(Family, Tables), dumps::Kept>,
    native_chains: HashMap<TableFamily, Vec<(ChainId, u32)>>,
    pace: pace::Pace,
}

impl Rulebook {
    /// Fails if this process may not read rules.
    pub fn check_access(&mut self) -> io::Result<()> {
        self.nft.generation()?;
        // Only root may list the legacy tables, and no list at all means that there are none.
        match std::fs::File::open(format!("/proc/{}", legacy::table_list(Family::Ipv4))) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(()),
        }
    }

    /// Forgets what has changed, or may have. Returns the time as of which the rest is true.
    pub fn refresh(&mut self, not_before: Moment) -> Moment {
        let now = host::now();
        let generation = self.nft.generation().ok();
        let has_nft_changed = std::mem::replace(&mut self.generation, generation) != generation;
        // Legacy tables have no generation to compare.
        let legacy_time = self.legacy.forget_before(not_before);
        let is_kept =
            |backend| if backend == Backend::IptablesLegacy { legacy_time.is_some() } else { !has_nft_changed };
        self.chains.retain(|id, _| is_kept(id.table.backend));
        self.proxies.retain(|(backend, _), _| is_kept(*backend));
        self.targets.retain(|(backend, _), _| is_kept(*backend));
        if has_nft_changed {
            self.native_chains.clear();
        }
        // A dump is dear, so an outdated one still answers a question that it is recent enough for.
        self.nft_dumps.retain(|_, kept| kept.is_true_at(generation) || kept.read_at >= not_before);
        let outdated = self.nft_dumps.values().filter(|kept| !kept.is_true_at(generation));
        outdated.map(|kept| kept.read_at).chain(legacy_time).min().unwrap_or(now)
    }

    pub fn chain(&mut self, id: &ChainId) -> io::Result<Option<Arc<Chain>>> {
        if let Some(chain) = self.chains.get(id) {
            return Ok(chain.clone());
        }
        let chain = match id.table.backend {
            Backend::IptablesLegacy => self.legacy.chain(id)?,
            _ => self.nft.chain(id)?,
        };
        if self.chains.len() == MAX_CACHED_CHAINS {
            self.chains.clear();
        }
        Ok(self.chains.entry(id.clone()).or_insert(chain.map(Arc::new)).clone())
    }

    pub fn rule(&mut self, id: &RuleId) -> io::Result<Option<Excerpt>> {
        Ok(self.chain(&id.chain)?.and_then(|chain| {
            let index = match id.handle {
                Some(_) => chain.rules.iter().position(|rule| rule.handle == id.handle)?,
                None => chain.rules.len(),
            };
            Some(Excerpt::new(&id.chain, &chain, index))
        }))
    }

    /// The rule and its neighbours as the node's own tool prints them, by position.
    pub fn rule_text(&mut self, id: &RuleId, printer: &mut Printer) -> io::Result<Vec<(usize, String)>> {
        // Positions come from the kernel and text from a program, so both must be of one generation.
        for _ in 0..3 {
            self.refresh(host::now());
            let Some(excerpt) = self.rule(id)? else { return Ok(Vec::new()) };
            let drops = self.chain(&id.chain)?.is_some_and(|chain| chain.drops_by_policy);
            let texts = printer.print(&excerpt, drops, self.generation)?;
            if self.nft.generation().ok() == self.generation {
                return Ok(texts);
            }
        }
        Err(io::Error::other("the rules keep changing"))
    }
}
