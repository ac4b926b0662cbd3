//! `cargo xtask`: builds, tests and demonstrates kptrace. Each command installs what it lacks.

#[path = "../../tests/src/cache.rs"]
mod cache;
mod checks;
mod debian;
mod dist;
mod ebpf;
mod image;
mod install;
mod lab;
mod product;
mod reproducible;
mod vm;

use std::{path::Path, process::ExitCode};

use anyhow::{Context, Result};
use flags::{Xtask, XtaskCmd};
use xshell::Shell;

mod flags {
    use std::path::PathBuf;

    use crate::product::Architecture;

    xflags::xflags! {
        /// Builds, tests and demonstrates kptrace.
        cmd xtask {
            /// Break a node in a small lab, and mend it as kptrace says. Needs root, and no Kubernetes.
            cmd demo {}
            /// Record the demo's rules again, from real kube-proxy.
            cmd demo-rules {}
            /// Draw the picture in docs/tui.md again, from the real TUI. Needs root.
            cmd picture {}
            /// Put the output of real runs into the README and docs/symptoms.md again. Needs root.
            cmd manual {}
            /// Run every test, or those whose name contains the filter. Needs root.
            cmd test {
                optional filter: String
            }
            /// Check formatting and run clippy, on the kernel programs too.
            cmd lint {}
            /// Check that the client compiles for macOS.
            cmd macos {}
            /// Rebuild the committed eBPF object.
            cmd ebpf {
                /// Only check that the committed object matches the source.
                optional --check
            }
            /// Bring up a three-node cluster and keep it until Ctrl-C. Needs root.
            cmd lab {
                /// iptables-nft (the default), iptables-legacy or nftables.
                optional --mode mode: String
                /// Set up this scenario's fault.
                optional --scenario name: String
                /// Set up the fault behind this symptom of docs/symptoms.md.
                optional --symptom symptom: String
                /// Run real kubelets and containerd, with kptrace's image on each node.
                optional --kubelets
            }
            /// Check, without kptrace, that each scenario's client sees what the scenario says.
            cmd faults {
                optional filter: String
            }
            /// Run the scenarios in QEMU on Debian's kernel 5.10, 6.1 or 6.12. Needs root.
            cmd vm {
                /// `all` runs CI's short set on the three at once.
                required kernel: String
                /// Only the tests whose name contains one of these words, separated by commas.
                optional filter: String
            }
            /// Run the benchmarks, or those named in a list with commas. Needs root.
            cmd bench {
                optional filter: String
            }
            /// Build the agents' OCI image, of $KPTRACE or else the static binary. Needs no Docker.
            cmd image {
                /// By default target/packages/kptrace-image.tar.
                optional --output file: PathBuf
            }
            /// Build the lab's stand-in for a stock image, in which short-lived agents run.
            cmd stock-image {
                required --output file: PathBuf
            }
            /// Build one static binary, and pack it as a tarball and a .deb, with a manifest for krew.
            cmd dist {
                /// x86_64 or aarch64; by default this machine's.
                optional architecture: Architecture
                /// Where the tarballs will be published, for krew's manifest.
                optional --url url: String
            }
        }
    }
}

fn main() -> ExitCode {
    let result = if reproducible::is_wrapping_rustc() {
        reproducible::run_rustc()
    } else {
        run(Xtask::from_env_or_exit().subcommand)
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(command: XtaskCmd) -> Result<()> {
    let sh = &Shell::new()?;
    sh.change_dir(Path::new(env!("CARGO_MANIFEST_DIR")).parent().context("no workspace")?);
    match command {
        XtaskCmd::Demo(_) => lab::demo(sh),
        XtaskCmd::DemoRules(_) => lab::record_demo_rules(sh),
        XtaskCmd::Picture(_) => lab::draw_picture(sh),
        XtaskCmd::Manual(_) => lab::refresh_manual(sh),
        XtaskCmd::Test(test) => checks::test(sh, test.filter.as_deref()),
        XtaskCmd::Lint(_) => checks::lint(sh),
        XtaskCmd::Macos(_) => checks::macos(sh),
        XtaskCmd::Ebpf(ebpf) if ebpf.check => ebpf::check(sh),
        XtaskCmd::Ebpf(_) => ebpf::update(sh),
        XtaskCmd::Lab(lab) => lab::up(sh, lab),
        XtaskCmd::Faults(faults) => lab::faults(sh, faults.filter.as_deref()),
        XtaskCmd::Vm(vm) => vm::run(sh, &vm.kernel, vm.filter.as_deref()),
        XtaskCmd::Bench(bench) => lab::bench(sh, bench.filter.as_deref()),
        XtaskCmd::Image(image) => image::build(sh, image.output),
        XtaskCmd::StockImage(image) => image::build_stock(sh, &image.output),
        XtaskCmd::Dist(dist) => {
            dist::run(sh, dist.architecture.map_or_else(product::Architecture::own, Ok)?, dist.url.as_deref())
        }
    }
}
