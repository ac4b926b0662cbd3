//! Packs the static binary as a tarball and as a Debian package.

use std::{fs, os::unix::fs::symlink, path::Path};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{
    install,
    product::{self, Architecture},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/kptrace"),
    ("zsh", "share/zsh/vendor-completions/_kptrace"),
    ("fish", "share/fish/vendor_completions.d/kptrace.fish"),
];

pub fn run(sh: &Shell, architecture: Architecture, url: Option<&str>) -> Result<()> {
    install::debian(sh, &[("dpkg-deb", "dpkg")])?;
    let binary = product::static_binary(sh, architecture)?;
    let size = fs::metadata(&binary)?.len();

    let (directory, scratch) = (sh.create_dir(product::target_directory()?.join("packages"))?, sh.create_temp_dir()?);
    let (scratch, name) = (scratch.path(), format!("kptrace-{VERSION}-{}", architecture.rust_name()));
    lay_out(sh, &binary, &scratch.join(&name))?;
    let tarball = directory.join(format!("{name}.tar.gz"));
    cmd!(sh, "tar --create --gzip --sort=name --owner=0 --group=0 --file {tarball} --directory {scratch} {name}")
        .run()?;

    let root = sh.create_dir(scratch.join("package"))?;
    fs::rename(scratch.join(&name), root.join("usr"))?;
    symlink("kptrace", root.join("usr/bin/kubectl-kptrace"))?;
    sh.write_file(root.join("DEBIAN/control"), control(architecture, size))?;
    cmd!(sh, "dpkg-deb --root-owner-group -Zxz --build {root} {directory}").run()?;

    let _inside = sh.push_dir(&directory);
    sh.write_file("kptrace.yaml", krew_manifest(sh, url)?)?;
    let files = sh.read_dir(".")?;
    let packages = files.iter().filter_map(|path| path.file_name()).filter(|name| *name != "SHA256SUMS");
    sh.write_file("SHA256SUMS", cmd!(sh, "sha256sum {packages...}").read()? + "\n")?;
    println!("The binary has {size} bytes. Its packages are in {}", directory.display());
    Ok(())
}

/// For each tarball in the current directory. Without a URL, krew takes the tarball with `--archive`.
fn krew_manifest(sh: &Shell, url: Option<&str>) -> Result<String> {
    let mut manifest = format!(
        "apiVersion: krew.googlecontainertools.github.com/v1alpha2\nkind: Plugin\nmetadata:\n  name: kptrace\nspec:\n  \
         version: v{VERSION}\n  shortDescription: Say why a pod cannot reach a Service\n  description: |\n    \
         Traces connections through the kernels of the nodes with eBPF, and names\n    \
         the rule, the cause and the fix. Start with: kubectl kptrace why\n  platforms:\n"
    );
    for architecture in [Architecture::X86_64, Architecture::Aarch64] {
        let name = format!("kptrace-{VERSION}-{}", architecture.rust_name());
        let tarball = format!("{name}.tar.gz");
        if sh.path_exists(&tarball) {
            let (digest, place) =
                (cmd!(sh, "sha256sum {tarball}").quiet().read()?, url.map(|url| url.trim_end_matches('/')));
            manifest += &format!(
                "    - selector:\n        matchLabels: {{os: linux, arch: {}}}\n      uri: {}{tarball}\n      sha256: {digest:.64}\n      \
                 files:\n        - {{from: {name}/bin/kptrace, to: .}}\n        - {{from: {name}/share/doc/kptrace/LICENSE-*, to: .}}\n      \
                 bin: kptrace\n",
                architecture.debian_name(),
                place.map(|url| format!("{url}/")).unwrap_or_default()
            );
        }
    }
    Ok(manifest)
}

/// As under `/usr`.
fn lay_out(sh: &Shell, binary: &Path, prefix: &Path) -> Result<()> {
    sh.copy_file(binary, sh.create_dir(prefix.join("bin"))?)?;
    sh.copy_file("deploy/kptrace.service", sh.create_dir(prefix.join("lib/systemd/system"))?)?;
    for file in ["README.md", "CHANGELOG.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        sh.copy_file(file, sh.create_dir(prefix.join("share/doc/kptrace"))?)?;
    }
    // Another architecture's binary cannot be run here, and would print the same.
    let own = product::static_binary(sh, Architecture::own()?)?;
    for (shell, path) in COMPLETIONS {
        sh.write_file(prefix.join(path), cmd!(sh, "{own} completions {shell}").read()? + "\n")?;
    }
    let manual = sh.create_dir(prefix.join("share/man/man1"))?;
    cmd!(sh, "{own} manual-pages {manual}").quiet().run()?;
    Ok(cmd!(sh, "gzip --best --no-name --recursive {manual}").quiet().run()?)
}

fn control(architecture: Architecture, size: u64) -> String {
    format!(
        "Package: kptrace\nVersion: {VERSION}\nArchitecture: {}\nMaintainer: The kptrace authors\n\
         Installed-Size: {}\nSuggests: iptables, nftables\nSection: net\nPriority: optional\n\
         Description: explains why traffic to a Kubernetes Service fails\n \
         It names the Service, the rule and the cause of a failed connection,\n and says how to fix it.\n",
        architecture.debian_name(),
        size.div_ceil(1024)
    )
}
