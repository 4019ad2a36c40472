-- Cancel a job and erase everything of it. Answers whether there was one.
return erase(take()) and 1 or 0
