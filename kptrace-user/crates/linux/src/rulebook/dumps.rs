//! The text of the node's iptables rules and ipsets, for the evaluator.

use std::{io, sync::Arc};

use model::{
    facts::{
        evaluation::Evaluation,
        hook_query::{Fate, HookQuery},
        rules::{Backend, TableId},
    },
    net::{Family, Hook},
    time::Moment,
};
use rules::{
    evaluate::evaluate,
    save::{self, Dump},
};

use super::{Rulebook, tools};

/// Nearly all of kube-proxy's rules are in nat, and most drops can be explained without it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Tables {
    All,
    WithoutNat,
}

/// A dump of iptables-nft; `None` inside if it has no tables.
pub(super) struct Kept {
    dump: Option<Arc<Dump>>,
    pub read_at: Moment,
    generation: Option<u32>,
}

impl Kept {
    /// An ipset changes without a new generation of the rules.
    pub fn is_true_at(&self, generation: Option<u32>) -> bool {
        self.generation == generation && self.dump.as_ref().is_none_or(|dump| dump.sets.is_empty())
    }
}

impl Rulebook {
    pub fn evaluate(&mut self, query: &HookQuery) -> io::Result<Evaluation> {
        // Only in OUTPUT does a table that can drop come after nat.
        let needs_nat = query.fate == Fate::Passed || query.hook == Hook::Output;
        let dumps = self.dumps(query.family, if needs_nat { Tables::All } else { Tables::WithoutNat })?;
        Ok(evaluate(&dumps.iter().map(Arc::as_ref).collect::<Vec<_>>(), query))
    }

    /// One for each iptables backend that has tables.
    pub fn dumps(&mut self, family: Family, tables: Tables) -> io::Result<Vec<Arc<Dump>>> {
        if !self.nft_dumps.contains_key(&(family, tables)) {
            let (read_at, generation) = (host::now(), self.nft.generation().ok());
            let dump = self.nft_dump(family, tables)?.map(Arc::new);
            self.nft_dumps.insert((family, tables), Kept { dump, read_at, generation });
        }
        Ok(self.nft_dumps[&(family, tables)].dump.iter().cloned().chain(self.legacy.dump(family)?).collect())
    }

    fn nft_dump(&mut self, family: Family, tables: Tables) -> io::Result<Option<Dump>> {
        let mut names = self.nft.tables(family.into())?;
        names.retain(|name| TableId::IPTABLES_NAMES.contains(&name.as_str()));
        names.retain(|name| tables == Tables::All || name != "nat");
        if names.is_empty() {
            return Ok(None);
        }
        self.pace.run(|| {
            let text = match tables {
                Tables::All => tools::save(Backend::IptablesNft, family, &[])?,
                Tables::WithoutNat => {
                    names.iter().map(|name| tools::list(family, name, None)).collect::<io::Result<_>>()?
                }
            };
            with_sets(text, Backend::IptablesNft, family).map(Some)
        })
    }
}

/// Parses what a backend's save program printed, with the ipsets if a rule uses one.
pub(super) fn with_sets(mut text: String, backend: Backend, family: Family) -> io::Result<Dump> {
    // Asking for sets where there are none would load their module. Without them, their matches are undecided.
    if text.contains(" --match-set ") {
        text += &tools::run("ipset", &["save"]).inspect_err(|error| log::info!("{error}")).unwrap_or_default();
    }
    let mut dump = save::parse(&text).map_err(io::Error::other)?;
    for table in &mut dump.tables {
        (table.backend, table.family) = (Some(backend), Some(family));
    }
    Ok(dump)
}
