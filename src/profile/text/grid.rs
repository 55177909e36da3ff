//! Text in columns, ruled as PyTorch rules it.

use std::fmt::{self, Write};

pub(crate) struct GridColumn {
    pub(crate) title: String,
    pub(crate) width: usize,
    pub(crate) left_aligned: bool,
}

/// Columns of fixed widths. A cell that is too long overflows.
pub(crate) struct Grid(pub(crate) Vec<GridColumn>);

impl Grid {
    /// Writes a whole table whose columns fit their cells. The first column is left-aligned.
    pub(crate) fn write_fitted(out: &mut impl Write, titles: &[&str], rows: &[Vec<String>]) -> fmt::Result {
        let column = |(index, title): (usize, &&str)| GridColumn {
            title: (*title).to_owned(),
            width: rows.iter().map(|row| width(&row[index])).fold(width(title), usize::max),
            left_aligned: index == 0,
        };
        let grid = Self(titles.iter().enumerate().map(column).collect());
        grid.head(out)?;
        for row in rows {
            grid.row(out, row)?;
        }
        grid.rule(out)
    }

    /// Missing cells at the end are blank.
    pub(crate) fn row(&self, out: &mut impl Write, cells: &[impl AsRef<str>]) -> fmt::Result {
        for (index, column) in self.0.iter().enumerate() {
            let cell = cells.get(index).map_or("", AsRef::as_ref);
            // Padding by a format width would panic past 65,535.
            let padding = " ".repeat(column.width.saturating_sub(width(cell)));
            match column.left_aligned {
                true => write!(out, "{cell}{padding}  ")?,
                false => write!(out, "{padding}{cell}  ")?,
            }
        }
        writeln!(out)
    }

    pub(crate) fn head(&self, out: &mut impl Write) -> fmt::Result {
        self.rule(out)?;
        self.row(out, &self.0.iter().map(|column| &column.title).collect::<Vec<_>>())?;
        self.rule(out)
    }

    pub(crate) fn rule(&self, out: &mut impl Write) -> fmt::Result {
        for column in &self.0 {
            write!(out, "{}  ", "-".repeat(column.width))?;
        }
        writeln!(out)
    }

    pub(crate) fn banner(&self, out: &mut impl Write, text: &str) -> fmt::Result {
        let length: usize = self.0.iter().map(|column| column.width + 2).sum();
        writeln!(out, "{}\n{text}", "=".repeat(length - 2))
    }
}

/// PyTorch counts code points.
pub(crate) fn width(text: &str) -> usize {
    text.chars().count()
}
