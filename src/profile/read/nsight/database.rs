//! An export, opened read-only. Its tables and columns differ between releases of Nsight Systems.

use std::path::Path;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rusqlite::{Connection, OpenFlags, OptionalExtension};

/// Why an export cannot be read.
pub(super) type ExportError = Box<dyn std::error::Error>;

pub(super) struct Export {
    connection: Connection,
    tables: HashSet<String>,
}

impl Export {
    pub(super) fn open(path: &Path) -> Result<Self, ExportError> {
        // SQLite would take a relative path that starts with `file:` for a URI.
        let path = std::path::absolute(path)?;
        let connection = Connection::open_with_flags(
            path,
            OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX,
        )?;
        // Views are passed over, because a view can run any query for any length of time.
        let tables = connection
            .prepare("SELECT name FROM sqlite_master WHERE type = 'table'")?
            .query_map([], |row| row.get(0))?
            .collect::<Result<_, _>>()?;
        Ok(Self { connection, tables })
    }

    pub(super) fn has_table(&self, prefix: &str) -> bool {
        self.tables.iter().any(|table| table.starts_with(prefix))
    }

    /// Gives `visit` each row of `table`, with the `columns` in this order. A column that ends in `?` reads as NULL if
    /// the table lacks it. A missing table has no rows, since Nsight leaves out empty ones.
    pub(super) fn for_each_row(
        &self,
        table: &str,
        columns: &[&str],
        mut visit: impl FnMut(&rusqlite::Row<'_>) -> Result<(), ExportError>,
    ) -> Result<(), ExportError> {
        if !self.tables.contains(table) {
            return Ok(());
        }
        let mut read = || -> Result<(), ExportError> {
            let everything = self.connection.prepare(&format!("SELECT * FROM {table}"))?;
            let present = everything.column_names();
            let mut chosen = Vec::new();
            for column in columns {
                chosen.push(match column.trim_end_matches('?') {
                    name if present.contains(&name) => format!("\"{name}\""),
                    _ if column.ends_with('?') => "NULL".to_owned(),
                    _ => return Err(format!("it has no column {column}").into()),
                });
            }
            let mut statement =
                self.connection.prepare(&format!("SELECT {} FROM {table}", chosen.join(", ")))?;
            let mut rows = statement.query([])?;
            while let Some(row) = rows.next()? {
                visit(row)?;
            }
            Ok(())
        };
        read().map_err(|error| format!("in the table {table}: {error}").into())
    }
}

/// The texts that rows refer to by id. Only those that a row asks for are read.
pub(super) struct StringIds<'a> {
    lookup: rusqlite::Statement<'a>,
    known: HashMap<i64, Arc<str>>,
}

impl<'a> StringIds<'a> {
    pub(super) fn new(export: &'a Export) -> Result<Self, ExportError> {
        if !export.tables.contains("StringIds") {
            return Err("it has no table StringIds".into());
        }
        // A table that a tool has copied may have lost its key, and each lookup would then read all of it.
        let is_keyed = "SELECT 1 FROM pragma_table_info('StringIds') WHERE name = 'id' AND pk > 0";
        let mut table = "StringIds";
        if !export.connection.prepare(is_keyed)?.exists([])? {
            export.connection.execute_batch(
                "PRAGMA temp_store = MEMORY;
                 CREATE TEMP TABLE keyed (id INTEGER PRIMARY KEY, value);
                 INSERT OR IGNORE INTO keyed SELECT id, value FROM StringIds",
            )?;
            table = "temp.keyed";
        }
        let lookup = export.connection.prepare(&format!("SELECT value FROM {table} WHERE id = ?"))?;
        Ok(Self { lookup, known: HashMap::default() })
    }

    pub(super) fn get(&mut self, id: i64) -> Result<Arc<str>, ExportError> {
        if let Some(known) = self.known.get(&id) {
            return Ok(Arc::clone(known));
        }
        let text = self.lookup.query_row([id], |row| Ok(text(row, 0)?.map(Arc::from))).optional()?.flatten();
        let text = text.ok_or_else(|| format!("a row refers to the text {id}, which StringIds lacks"))?;
        Ok(Arc::clone(self.known.entry(id).or_insert(text)))
    }
}

/// A column of text. Programs can give NVTX any bytes, so what is not UTF-8 is replaced.
pub(super) fn text<'r>(
    row: &'r rusqlite::Row<'_>,
    column: usize,
) -> rusqlite::Result<Option<std::borrow::Cow<'r, str>>> {
    Ok(row.get_ref(column)?.as_bytes_or_null()?.map(String::from_utf8_lossy))
}
