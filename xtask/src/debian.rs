//! Fetches Debian packages and unpacks them, without installing them or touching apt's own state.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Cmd, Shell, cmd};

use crate::product::Architecture;

const MIRROR: &str = "http://deb.debian.org/debian";
const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// The package list of one Debian release. apt checks its signature, and each package against it.
pub struct Release {
    architecture: &'static str,
    directory: PathBuf,
}

impl Release {
    /// `directory` is for apt's files and the downloads.
    pub fn open(sh: &Shell, codename: &str, architecture: Architecture, directory: &Path) -> Result<Self> {
        let architecture = architecture.debian_name();
        sh.create_dir(directory.join("lists/partial"))?;
        let source =
            format!("deb [arch={architecture} signed-by={KEYRING} target=Packages] {MIRROR} {codename} main\n");
        sh.write_file(directory.join("sources.list"), source)?;
        let release = Self { architecture, directory: directory.into() };
        let updated = release.apt(sh, "apt-get").args(["update", "--error-on=any"]).run();
        updated.with_context(|| format!("cannot list the packages of Debian {codename}"))?;
        Ok(release)
    }

    /// The package that a metapackage stands for.
    pub fn first_dependency(&self, sh: &Shell, package: &str) -> Result<String> {
        let record = self.apt(sh, "apt-cache").args(["show", &format!("{package}:{}", self.architecture)]).read()?;
        let name = record.lines().find_map(|line| line.strip_prefix("Depends: ")?.split([' ', ',']).next());
        Ok(name.with_context(|| format!("{package} depends on nothing"))?.into())
    }

    /// Unpacks the files that match `patterns`, or else all, into `prefix`.
    pub fn unpack(&self, sh: &Shell, packages: &[&str], patterns: &[String], prefix: &Path) -> Result<()> {
        let _directory = sh.push_dir(&self.directory);
        self.apt(sh, "apt-get").arg("download").args(packages).run()?;
        unpack_all(sh, &self.directory, patterns, prefix)
    }

    fn apt<'a>(&self, sh: &'a Shell, program: &str) -> Cmd<'a> {
        let directory = self.directory.display();
        let options = [
            format!("Dir::Etc::SourceList={directory}/sources.list"),
            format!("Dir::State::Lists={directory}/lists"),
            format!("Dir::Cache={directory}"),
            "Dir::Cache::pkgcache=pkgcache.bin".into(),
            "Dir::Etc::SourceParts=-".into(),
            "Dir::State::status=/dev/null".into(),
            format!("APT::Architecture={}", self.architecture),
            "APT::Sandbox::User=root".into(),
            "Acquire::GzipIndexes=false".into(),
        ];
        sh.cmd(program).quiet().arg("-q=1").args(options.iter().flat_map(|option| ["-o", option]))
    }
}

/// Unpacks a package of the machine's own release, with those of its dependencies that are not installed.
pub fn unpack_with_dependencies(sh: &Shell, package: &str, downloads: &Path, prefix: &Path) -> Result<()> {
    sh.create_dir(downloads.join("partial"))?;
    let download = || {
        cmd!(sh, "apt-get install -qq --download-only --no-install-recommends {package}")
            .args(["-o", "APT::Sandbox::User=root", "-o", "Debug::NoLocking=true", "-o"])
            .arg(format!("Dir::Cache::Archives={}", downloads.display()))
            .run()
    };
    download().or_else(|_| cmd!(sh, "apt-get update -qq").run().and_then(|()| download()))?;
    unpack_all(sh, downloads, &[], prefix)
}

/// Has `fill` make a directory, given one for scratch files. One that was cut short is never used.
pub fn once(sh: &Shell, prefix: PathBuf, fill: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<PathBuf> {
    if !prefix.exists() {
        let scratch = prefix.with_added_extension("partial");
        sh.remove_path(&scratch)?;
        let unfinished = sh.create_dir(scratch.join("prefix"))?;
        fill(&scratch, &unfinished)?;
        fs::rename(unfinished, &prefix)?;
        sh.remove_path(scratch)?;
    }
    Ok(prefix)
}

pub fn unpack_all(sh: &Shell, downloads: &Path, patterns: &[String], prefix: &Path) -> Result<()> {
    const UNPACK: &str = r#"dpkg-deb --fsys-tarfile "$0" | tar --extract --wildcards "$@""#;
    sh.create_dir(prefix)?;
    for package in sh.read_dir(downloads)?.iter().filter(|path| path.extension().is_some_and(|end| end == "deb")) {
        cmd!(sh, "bash -o pipefail -c {UNPACK} {package} --directory {prefix} {patterns...}").quiet().run()?;
        sh.remove_path(package)?;
    }
    Ok(())
}
