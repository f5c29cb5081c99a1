// Finds and imports the function, and the libraries that it may use without bringing them.

import { existsSync, readFileSync, readdirSync, statSync } from "node:fs";
import Module, { createRequire } from "node:module";
import { extname, join, resolve } from "node:path";
import { fileURLToPath, pathToFileURL } from "node:url";

const require = createRequire(import.meta.url);
const EXTENSIONS = process.env.LOAD_ESM === "false" ? [".js", ".cjs", ".mjs"] : [".js", ".mjs", ".cjs"];
const PREINSTALLED = Object.keys(require("./package.json").dependencies);
const LIBRARIES = process.env.MEITNER_LIBRARIES || fileURLToPath(new URL(".", import.meta.url));
const LIBRARY_MODULES = join(LIBRARIES, "node_modules");

export const requireLibrary = createRequire(join(LIBRARIES, "package.json"));

/** Lets `require` fall back on the libraries, also if they are installed after we start. */
export function addLibraries() {
  process.env.NODE_PATH = [process.env.NODE_PATH, LIBRARY_MODULES].filter(Boolean).join(":");
  /** @type {any} */ (Module)._initPaths();
}

/**
 * The library, of those that Fission's image has, whose absence caused the error.
 * @param {any} error
 */
export function missingLibrary(error) {
  const name = /Cannot find (?:module|package) '([^'/]+)/.exec(String(error?.message))?.[1];
  return name && PREINSTALLED.includes(name) ? name : undefined;
}

/**
 * @param {string} path a file or a folder
 * @param {string} entryPoint `file.export`, `file` or empty
 * @returns {Promise<Function>}
 */
export async function load(path, entryPoint) {
  const [fileName, exportName] = entryPoint.replace(/^\.\//, "").replace(/\.[cm]?js(?=\.)/, "").split(".");
  const file = statSync(path).isDirectory() ? findFile(path, fileName) : path;
  const exports = await importFile(file);
  const byDefault = [exports?.default?.default, exports?.default, exports];
  // `index.js` names an export `js` in Fission; where there is none, the file is meant.
  const named = exportName ? [exports?.[exportName], exports?.default?.[exportName]] : [];
  const candidates = !exportName || EXTENSIONS.includes(`.${exportName}`) ? [...named, ...byDefault] : named;
  const fn = candidates.find((candidate) => typeof candidate === "function");
  if (!fn) {
    const offered = Object.keys(exports ?? {}).join(", ") || "nothing by name";
    throw new Error(
      `${file} exports no ${exportName ? `function "${exportName}"` : "default function"} ` +
        `(it exports: ${offered}); set the entry point to FILE.EXPORT`,
    );
  }
  // A socket arrives too late to install `ws`, so a function that names one asks for it now.
  if (/^[^(]*\(\s*(ws|socket|websocket)\s*[,)]/i.test(String(fn))) requireLibrary("ws");
  return fn;
}

/**
 * @param {string} folder
 * @param {string} name without its extension; empty to pick the obvious file
 */
function findFile(folder, name) {
  const named = name ? EXTENSIONS.map((extension) => join(folder, name + extension)).find(existsSync) : findMain(folder);
  if (named) return named;
  const files = readdirSync(folder).filter((file) => EXTENSIONS.includes(extname(file)));
  if (name || files.length === 0) {
    throw new Error(
      `the package has no ${name || "*"}.js, .mjs or .cjs (at its top: ${files.join(", ") || "no scripts"}); ` +
        "set the entry point to FILE or FILE.EXPORT",
    );
  }
  const preferred = ["index.js", "index.mjs", "index.cjs", "main.js"].find((file) => files.includes(file));
  return join(folder, preferred ?? files[0]);
}

/**
 * The file that `main` of package.json names, if it names one.
 * @param {string} folder
 */
function findMain(folder) {
  const manifest = resolve(folder, "package.json");
  const main = existsSync(manifest) ? require(manifest)?.main : undefined;
  if (!main || typeof main !== "string") return undefined;
  try {
    // Not the folder itself, for which Node would fall back on index.js.
    return require.resolve(resolve(folder, main));
  } catch (/** @type {any} */ error) {
    if (error?.code !== "MODULE_NOT_FOUND") throw error;
    throw new Error(
      `"main" of package.json is ${JSON.stringify(main)}, but the package has no such file; ` +
        'add or build that file, correct or remove "main", or set the entry point to FILE or FILE.EXPORT',
    );
  }
}

/**
 * `require` is several times faster than `import`, so it goes first.
 * @param {string} file
 * @returns {Promise<any>}
 */
async function importFile(file) {
  let url = pathToFileURL(file).href;
  try {
    return require(file);
  } catch (/** @type {any} */ error) {
    if (error instanceof SyntaxError && /import statement|token 'export'|import\.meta|await is only/.test(error.message)) {
      // Node before 20.19 does not detect a module by its syntax.
      url = `data:text/javascript;base64,${readFileSync(file, "base64")}`;
    } else if (!["ERR_REQUIRE_ESM", "ERR_REQUIRE_ASYNC_MODULE", "ERR_MODULE_NOT_FOUND"].includes(error?.code)) {
      throw error;
    }
  }
  try {
    return await import(url);
  } catch (error) {
    if (!missingLibrary(error) || !existsSync(LIBRARY_MODULES) || !Module.register) throw error;
    letImportFindLibraries();
    return import(`${url}#with-libraries`);
  }
}

/** `import` ignores NODE_PATH. A hook costs a thread, so only a function that needs it gets it. */
function letImportFindLibraries() {
  const parentURL = JSON.stringify(pathToFileURL(join(LIBRARIES, "package.json")));
  const hook = `export const resolve = (name, context, next) => next(name, context).catch((error) =>
    next(name, { ...context, parentURL: ${parentURL} }).catch(() => Promise.reject(error)));`;
  Module.register(`data:text/javascript,${encodeURIComponent(hook)}`);
}
