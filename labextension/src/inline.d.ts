/** See the `inline` plugin in `scripts/build.mjs`. */
declare module "*?inline" {
  const text: string;
  export default text;
}
