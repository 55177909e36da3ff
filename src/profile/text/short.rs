//! Fits names and sentences to a width in terminal columns. Names that differ still differ afterwards.

use std::fmt::{self, Write};

use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::escape::printable;
use crate::profile::pytorch::demangle;

/// A kernel's name without its return type, namespaces and parameters.
pub(crate) fn plain_kernel(name: &str) -> String {
    let name = if name.starts_with("_Z") { demangle(name) } else { name.into() };
    // `Memcpy HtoD (Pageable -> Device)` is no signature.
    if !name.contains("::") && !name.contains('<') && (name.contains(" (") || !name.contains('(')) {
        return name.into_owned();
    }
    let name = name.replace("(anonymous namespace)::", "");
    let (mut plain, mut depth) = (String::new(), 0u32);
    let mut rest = name.strip_prefix("void ").unwrap_or(&name);
    while let Some(next) = rest.chars().next() {
        if let Some(after) = rest.strip_prefix("::") {
            plain.truncate(plain.trim_end_matches(|c: char| c.is_alphanumeric() || c == '_').len());
            rest = after;
            continue;
        }
        match next {
            '(' if depth == 0 && !plain.is_empty() => break,
            '<' => depth += 1,
            '>' => depth = depth.saturating_sub(1),
            _ => {}
        }
        plain.push(next);
        rest = &rest[next.len_utf8()..];
    }
    plain.replace(", ", ",").replace(" >", ">").replace("(int)", "").replace("(bool)", "")
}

/// Each name in at most `width` columns, which is 16 or more. Names that would come out the same show where they
/// first differ.
pub(crate) fn distinct(names: impl IntoIterator<Item = String>, width: usize) -> Vec<String> {
    let names: Vec<_> = names.into_iter().map(|name| printable(&name)).collect();
    let mut short: Vec<_> = names.iter().map(|name| cut(name, width)).collect();
    for group in equal_groups(&short) {
        let shared = |other: &str| {
            let mut pairs = names[group[0]].char_indices().zip(other.chars());
            pairs
                .find(|&((_, own), other)| own != other)
                .map_or(names[group[0]].len().min(other.len()), |((at, _), _)| at)
        };
        let shared = group[1..].iter().map(|&other| shared(&names[other])).min().unwrap_or(0);
        let word =
            names[group[0]][..shared].rfind(['<', ',', '_', ' ', '/']).filter(|at| shared - at < width / 4);
        let from = word.map_or(shared, |at| at + 1);
        for &index in group.iter().filter(|&&index| names[index].width() > width) {
            let start = head(&names[index][..from], width / 2);
            short[index] = cut(&format!("{start}…{}", &names[index][from..]), width);
        }
    }
    // Overloads differ only in the parameters that were left out.
    for group in equal_groups(&short) {
        for (number, &index) in (1..).zip(&group) {
            let suffix = format!(" #{number}");
            short[index] = cut(&short[index], width - suffix.len()) + &suffix;
        }
    }
    short
}

/// The positions of each text that occurs more than once.
fn equal_groups(texts: &[String]) -> Vec<Vec<usize>> {
    let mut order: Vec<_> = (0..texts.len()).collect();
    order.sort_by_key(|&index| &texts[index]);
    let groups = order.chunk_by(|&a, &b| texts[a] == texts[b]);
    groups.filter(|group| group.len() > 1).map(<[usize]>::to_vec).collect()
}

fn head(text: &str, width: usize) -> &str {
    let mut used = 0;
    let end = text.char_indices().find(|&(_, c)| {
        used += c.width().unwrap_or(0);
        used > width
    });
    &text[..end.map_or(text.len(), |(at, _)| at)]
}

/// The start of text that is too wide, and an ellipsis.
pub(crate) fn cut(text: &str, width: usize) -> String {
    if text.width() <= width {
        text.to_owned()
    } else {
        format!("{}…", head(text, width.saturating_sub(1)))
    }
}

/// A name as it stands in a sentence.
pub(crate) fn quoted(name: &str) -> String {
    format!("`{}`", cut(&printable(name), 60))
}

/// Writes a paragraph in lines of at most `width` columns. `first` starts the first line, and indents the others.
pub(crate) fn wrap(out: &mut impl Write, first: &str, text: &str, width: usize) -> fmt::Result {
    let indent = " ".repeat(first.len());
    let (mut start, mut rest) = (first, text);
    loop {
        let fits = head(rest, width - first.len());
        if fits.len() == rest.len() {
            return writeln!(out, "{start}{rest}");
        }
        let line = fits.rsplit_once(' ').map_or(fits, |(words, _)| words);
        writeln!(out, "{start}{line}")?;
        (start, rest) = (&indent, rest[line.len()..].trim_start_matches(' '));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_loses_its_return_type_namespaces_and_parameters() {
        for (name, plain) in [
            ("void at::native::(anonymous namespace)::add<4, c10::Half>(int, a::B<int>)", "add<4,Half>"),
            ("_Z6kernelPf", "kernel"),
            ("ncclKernel_SendRecv(ncclDevComm*, unsigned long)", "ncclKernel_SendRecv"),
            ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
        ] {
            assert_eq!(plain_kernel(name), plain);
        }
    }

    #[test]
    fn any_names_come_out_distinct_and_within_the_width() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..300 {
            let mut name = || -> String {
                let end: String =
                    (0..random.u8(..4)).map(|_| random.choice(['a', '_', '語', '\n']).unwrap()).collect();
                "é".repeat(random.usize(..3) * 15) + &end.repeat(random.usize(1..9))
            };
            let short = distinct([name(), name(), name(), name()], 20);
            assert!(
                equal_groups(&short).is_empty() && short.iter().all(|name| name.width() <= 20),
                "{short:?}"
            );
        }
    }
}
