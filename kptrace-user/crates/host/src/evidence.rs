//! The flags that say how much may be added to the node to see more.

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Evidence")]
pub struct Evidence {
    /// Have the kernel name each rule. Adds an nftables table: do not save the ruleset with nft meanwhile
    #[arg(long, conflicts_with_all = ["read_only", "no_hooks"])]
    pub trace_rules: bool,
    /// Never add an nftables table, not even by the TUI's key
    #[arg(long)]
    pub read_only: bool,
    /// Add nothing to netfilter, not even programs. This costs the least, but a path then has no steps such as PREROUTING
    #[arg(long, conflicts_with_all = ["force_hooks", "force_rule_trace"])]
    pub no_hooks: bool,
    /// Use netfilter's hooks even while a program reads an NFQUEUE. If kptrace is killed, the queued packets are dropped
    #[arg(long)]
    pub force_hooks: bool,
    /// Trace rules even where that could make the kernel warn, or log each traced packet
    #[arg(long, conflicts_with = "read_only")]
    pub force_rule_trace: bool,
}

impl Evidence {
    pub fn wants_rule_trace(&self) -> bool {
        self.trace_rules || self.force_rule_trace
    }

    pub fn forbids_rule_trace(&self) -> bool {
        self.read_only || self.no_hooks
    }
}
