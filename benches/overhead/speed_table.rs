//! The figures that the layer has a target for, gathered from the parts that ran.

#[derive(Default)]
pub struct SpeedTable(Vec<String>);

impl SpeedTable {
    pub fn add_ratio(&mut self, name: impl AsRef<str>, ratio: f64, target: f64) {
        self.add(name.as_ref(), ratio, target, "x");
    }

    pub fn add_percent(&mut self, name: impl AsRef<str>, percent: f64, target: f64) {
        self.add(name.as_ref(), percent, target, "%");
    }

    fn add(&mut self, name: &str, value: f64, target: f64, unit: &str) {
        let verdict = if value <= target { "" } else { "  missed" };
        self.0.push(format!("{name:62}{value:9.2}{unit}{target:8}{unit}{verdict}"));
    }

    pub fn print(&self) {
        if !self.0.is_empty() {
            println!("\n{:62}{:>10}{:>9}\n{}", "Speed", "measured", "target", self.0.join("\n"));
        }
    }
}
