//! Builds the agents' OCI image from kptrace and this machine's Debian packages, without a daemon.

use std::{
    collections::BTreeSet,
    env, fs,
    os::unix::fs::{PermissionsExt, symlink},
    path::{self, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{
    install,
    product::{self, Architecture, Profile},
};

const NAME: &str = concat!("localhost/kptrace:", env!("CARGO_PKG_VERSION"));
const TOOLS: [&str; 4] = ["xtables-nft-multi", "xtables-legacy-multi", "nft", "ipset"];
/// The same files always give the same archive.
const REPRODUCIBLY: [&str; 5] = ["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "--numeric-owner"];
const MEDIA: &str = "application/vnd.oci.image";

pub fn build(sh: &Shell, output: Option<PathBuf>) -> Result<()> {
    install::debian(sh, &[("xtables-nft-multi", "iptables"), ("nft", "nftables"), ("ipset", "ipset")])?;
    install::debian(sh, &[("/etc/protocols", "netbase")])?;
    ensure!(install::exists("dpkg-query"), "the image is made of Debian's packages, so build it on Debian or Ubuntu");
    let binary = product::binary(sh, Profile::Release)?;
    let output = match output {
        Some(path) => path::absolute(path)?,
        None => sh.create_dir(product::target_directory()?.join("packages"))?.join("kptrace-image.tar"),
    };
    pack(sh, NAME, &output, |root| fill(sh, root, &binary))
}

/// The lab has no registry, so this stands in for a stock image: Debian's busybox, and any libraries that kptrace needs.
pub fn build_stock(sh: &Shell, output: &Path) -> Result<()> {
    let binary = product::binary(sh, Profile::Release)?;
    pack(sh, "docker.io/library/busybox:1.37", &path::absolute(output)?, |root| {
        libraries(sh, [&binary])?.iter().try_for_each(|file| copy(file, root, file))?;
        copy(Path::new("/bin/busybox"), root, Path::new("/bin/busybox"))?;
        Ok(["sh", "head", "gzip", "chmod", "mv", "sleep"]
            .iter()
            .try_for_each(|name| symlink("busybox", root.join("bin").join(name)))?)
    })
}

fn pack(sh: &Shell, name: &str, output: &Path, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let work = sh.create_temp_dir()?;
    let (root, layout) = (work.path().join("root"), work.path().join("layout"));
    fill(&root)?;
    lay_out(sh, name, &root, &layout)?;
    let members = ["blobs", "index.json", "manifest.json", "oci-layout"];
    cmd!(sh, "tar --create --file {output} --directory {layout} {REPRODUCIBLY...} {members...}").quiet().run()?;
    println!("{name} is {}", output.display());
    Ok(())
}

fn fill(sh: &Shell, root: &Path, binary: &Path) -> Result<()> {
    let extensions = format!("/usr/lib/{}-linux-gnu/xtables", env::consts::ARCH);
    let mut files: BTreeSet<PathBuf> = sh.read_dir(extensions)?.into_iter().collect();
    files.extend(TOOLS.map(|tool| Path::new("/usr/sbin").join(tool)));
    files.extend(libraries(sh, files.iter().chain([&binary.into()]))?);
    files.insert("/etc/protocols".into());
    files.iter().try_for_each(|file| copy(file, root, file))?;
    copy(binary, root, Path::new("/usr/bin/kptrace"))?;
    // There is no plain `iptables`: which backend that means is the node's choice, and a fix must name the right one.
    for backend in ["nft", "legacy"] {
        for name in ["iptables", "ip6tables"].map(|family| format!("usr/sbin/{family}-{backend}")) {
            for link in [format!("{name}-save"), name] {
                symlink(format!("xtables-{backend}-multi"), root.join(link))?;
            }
        }
    }
    for licence in sh
        .read_dir(".")?
        .iter()
        .filter_map(|path| path.file_name())
        .filter(|name| name.as_encoded_bytes().starts_with(b"LICENSE"))
    {
        copy(&sh.current_dir().join(licence), root, &Path::new("/usr/share/doc/kptrace").join(licence))?;
    }
    credit(sh, root, &files)?;
    Ok(cmd!(sh, "chmod -R u=rwX,go=rX {root}").quiet().run()?)
}

fn libraries<'a>(sh: &Shell, programs: impl IntoIterator<Item = &'a PathBuf>) -> Result<Vec<PathBuf>> {
    // A static binary makes ldd fail, and the others are listed all the same.
    let listing = cmd!(sh, "ldd").args(programs).quiet().ignore_status().ignore_stderr().read()?;
    ensure!(!listing.contains("not found"), "a library is missing:\n{listing}");
    let indented = listing.lines().filter(|line| line.starts_with('\t'));
    Ok(indented
        .filter_map(|line| line.split_whitespace().find(|word| word.starts_with('/')))
        .map(PathBuf::from)
        .collect())
}

/// Adds each package's copyright, and its entry where scanners of images look for one.
fn credit(sh: &Shell, root: &Path, files: &BTreeSet<PathBuf>) -> Result<()> {
    // dpkg may know a file with or without /usr, and not know the other.
    let names = files.iter().flat_map(|file| {
        let bare = file.strip_prefix("/usr").or(file.strip_prefix("/")).unwrap_or(file);
        [Path::new("/").join(bare), Path::new("/usr").join(bare)]
    });
    let owners = cmd!(sh, "dpkg-query --search").args(names).quiet().ignore_status().ignore_stderr().read()?;
    let packages: BTreeSet<_> =
        owners.lines().filter_map(|line| Some(line.split_once(": ")?.0)).filter(|it| !it.contains(' ')).collect();
    for package in packages {
        let name = package.split(':').next().unwrap_or(package);
        sh.write_file(
            root.join("var/lib/dpkg/status.d").join(name),
            cmd!(sh, "dpkg-query --status {package}").quiet().read()? + "\n",
        )?;
        // Slim systems are installed without them.
        let copyright = Path::new("/usr/share/doc").join(name).join("copyright");
        if copyright.exists() {
            copy(&copyright, root, &copyright)?;
        }
    }
    copy(Path::new("/etc/os-release"), root, Path::new("/etc/os-release"))
}

fn copy(file: &Path, root: &Path, name: &Path) -> Result<()> {
    let target = root.join(name.strip_prefix("/")?);
    fs::create_dir_all(target.parent().context("a file has no directory")?)?;
    fs::copy(file, &target).with_context(|| format!("cannot copy {}", file.display()))?;
    let mode = fs::metadata(&target)?.permissions().mode() & 0o755;
    Ok(fs::set_permissions(target, fs::Permissions::from_mode(mode))?)
}

/// An OCI image layout, with the manifest that `docker load` looks for as well.
fn lay_out(sh: &Shell, name: &str, root: &Path, layout: &Path) -> Result<()> {
    let (blobs, scratch) = (sh.create_dir(layout.join("blobs/sha256"))?, layout.join("scratch"));
    let store = |kind: &str| {
        let digest = cmd!(sh, "sha256sum").arg(&scratch).quiet().read()?;
        let digest: String = digest.chars().filter(char::is_ascii_hexdigit).take(64).collect();
        let size = fs::metadata(&scratch)?.len();
        fs::rename(&scratch, blobs.join(&digest))?;
        anyhow::Ok((format!(r#""mediaType":"{MEDIA}.{kind}","digest":"sha256:{digest}","size":{size}"#), digest))
    };
    cmd!(sh, "tar --create --file {scratch} --directory {root} {REPRODUCIBLY...} .").quiet().run()?;
    let (layer, layer_digest) = store("layer.v1.tar")?;

    let platform = format!(r#""architecture":"{}","os":"linux""#, Architecture::own()?.debian_name());
    let process = r#""Entrypoint":["kptrace"],"Cmd":["agent"],"Env":["PATH=/usr/bin:/usr/sbin"]"#;
    let files = format!(r#""type":"layers","diff_ids":["sha256:{layer_digest}"]"#);
    sh.write_file(&scratch, format!(r#"{{{platform},"config":{{{process}}},"rootfs":{{{files}}}}}"#))?;
    let (config, config_digest) = store("config.v1+json")?;

    let kind = format!(r#""schemaVersion":2,"mediaType":"{MEDIA}.manifest.v1+json""#);
    sh.write_file(&scratch, format!(r#"{{{kind},"config":{{{config}}},"layers":[{{{layer}}}]}}"#))?;
    let (manifest, _) = store("manifest.v1+json")?;

    let names = format!(r#""io.containerd.image.name":"{name}","org.opencontainers.image.ref.name":"{name}""#);
    let index = format!(
        r#"{{"schemaVersion":2,"manifests":[{{{manifest},"platform":{{{platform}}},"annotations":{{{names}}}}}]}}"#
    );
    sh.write_file(layout.join("index.json"), index)?;
    sh.write_file(layout.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#)?;
    let parts = format!(r#""Config":"blobs/sha256/{config_digest}","Layers":["blobs/sha256/{layer_digest}"]"#);
    Ok(sh.write_file(layout.join("manifest.json"), format!(r#"[{{{parts},"RepoTags":["{name}"]}}]"#))?)
}

/// What the lab's kubelets run pods with. The packages are unpacked, since installing them starts a daemon.
pub fn install_runtime(sh: &Shell) -> Result<()> {
    install::debian(sh, &[(&format!("/usr/lib/{}-linux-gnu/libseccomp.so.2", env::consts::ARCH), "libseccomp2")])?;
    install::debian(sh, &[("/usr/share/doc/busybox-static", "busybox-static")])?;
    install::unpacked(sh, &crate::cache::container_runtime()?, &["containerd", "runc", "containernetworking-plugins"])
}
