//! `kptrace doctor`.

use kubernetes::Sources;

use super::Listing;

#[derive(clap::Args)]
#[command(after_help = "Attaches nothing and changes nothing. Exits 1 if watch cannot work here.")]
pub struct Doctor {
    /// How to show the findings
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Listing,
    #[command(flatten)]
    pub sources: Sources,
}
