pub fn draw() -> anyhow::Result<String> {
    anyhow::bail!("not written yet")
}
