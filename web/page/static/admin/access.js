// What only admins are shown. The server refuses the others whatever the page shows.

import { user } from "../server/key.js";

user.then(({ admin }) => {
  for (const each of document.querySelectorAll(".for-admins")) each.hidden = !admin;
  for (const each of document.querySelectorAll(".for-others")) each.hidden = Boolean(admin);
});

/** A view that is shown only once the server has said that the user is an admin. */
export const forAdmins = (show) => async (signal) => (await user).admin && !signal.aborted && show(signal);
