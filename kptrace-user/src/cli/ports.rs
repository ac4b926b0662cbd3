//! `kptrace ports`.

use std::ops::RangeInclusive;

use kubernetes::Sources;

use super::{Listing, values};

#[derive(clap::Args)]
#[command(after_help = "Needs no eBPF. Without root or the API server it shows what it can, and says what is missing.")]
pub struct Ports {
    /// Explain every role of these ports or ranges [default: list all that this node serves]
    #[arg(value_name = "PORT", value_parser = values::ports, value_delimiter = ',')]
    pub ports: Vec<RangeInclusive<u16>>,
    /// How to show them
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    pub output: Listing,
    #[command(flatten)]
    pub sources: Sources,
}
