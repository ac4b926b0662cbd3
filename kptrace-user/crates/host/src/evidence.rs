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
    /// Add nothing to netfilter, not even programs. Costs the least; a report's path then has no hooks
    #[arg(long, conflicts_with_all = ["force_hooks", "force_rule_trace"])]
    pub no_hooks: bool,
    /// Use netfilter's hooks although a program reads an NFQUEUE. After kill -9, its waiting packets are dropped
    #[arg(long)]
    pub force_hooks: bool,
    /// As --trace-rules, although the kernel could warn, or log each traced packet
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
